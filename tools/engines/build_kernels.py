"""Compiles the AVX2 kernels of an unpacked vLLM into its `_C_AVX2.abi3.so`.

vLLM's own build fetches oneDNN with git. This one leaves those operators out, and vLLM then uses torch's.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch.utils.cpp_extension import include_paths, library_paths

FLAGS = ["-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mf16c", "-mavx2", "-Icsrc"]
DEFINES = ["NDEBUG", "VLLM_CPU_EXTENSION", "TORCH_EXTENSION_NAME=_C_AVX2", "Py_LIMITED_API=3"]
# A compiler takes up to 2 GB.
MOST_JOBS = 4


def cut(path: str, pattern: str, replacement: str) -> None:
    """Edits a source file, starting from the original if this has run before."""
    original = Path(f"{path}.original")
    if not original.exists():
        Path(path).rename(original)
    text, count = re.subn(pattern, replacement, original.read_text(), flags=re.S)
    if count != 1:
        sys.exit(f"{path} has {count} places that match {pattern}, and one was expected")
    Path(path).write_text(text)


def sources() -> list[str]:
    cut("csrc/cpu/torch_bindings.cpp", r'ops\.def\("release_dnnl_matmul_handler.*?(?=#endif)', "")
    subprocess.run([sys.executable, "generate_cpu_attn_dispatch.py"], cwd="csrc/cpu", check=True)
    cmake = Path("cmake/cpu_extension.cmake").read_text()
    listed = cmake.partition("set(VLLM_EXT_SRC_AVX2")[2].partition(")")[0]
    return [source for source in re.findall(r'"(csrc/[^"]+)"', listed) if "dnnl" not in source]


def compile_one(compiler: str, source: str) -> str:
    output = Path("objects", f"{Path(source).name}.o")
    if not output.exists():
        folders = [*include_paths(), sysconfig.get_paths()["include"], f"{sys.prefix}/include"]
        options = [*FLAGS, *(f"-D{name}" for name in DEFINES), *(f"-I{folder}" for folder in folders)]
        subprocess.run([compiler, *options, "-c", source, "-o", output], check=True)
        print("compiled", source, flush=True)
    return str(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("compiler")
    arguments = parser.parse_args()
    os.chdir(arguments.folder)
    Path("objects").mkdir(exist_ok=True)
    with ThreadPoolExecutor(min(MOST_JOBS, len(os.sched_getaffinity(0)))) as pool:
        objects = list(pool.map(partial(compile_one, arguments.compiler), sources()))
    link = [arguments.compiler, "-shared", "-fopenmp", *objects, "-o", "_C_AVX2.abi3.so"]
    for folder in [*library_paths(), f"{sys.prefix}/lib"]:
        link += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*link, "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"], check=True)


if __name__ == "__main__":
    main()
