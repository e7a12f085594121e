"""Authorities and certificates, made by `openssl`."""

import subprocess

from support import program

_KEY = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"


def _openssl(*words, text=None):
    return subprocess.run(
        [program("openssl"), *map(str, words)], input=text, capture_output=True, check=True
    ).stdout


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.certificate, self._key = folder / "ca.crt", folder / "ca.key"
        _openssl(
            "req",
            "-x509",
            *_KEY,
            "-subj",
            f"/CN={folder.name}",
            "-keyout",
            self._key,
            "-out",
            self.certificate,
        )
        (folder / "issued").touch()
        self._config = folder / "ca.cnf"
        self._config.write_text(
            f"[ca]\ndefault_ca=it\n[it]\ndatabase={folder}/issued\nnew_certs_dir={folder}\nrand_serial=yes\n"
            "serial=unused\ndefault_md=sha256\npolicy=any\nunique_subject=no\ncopy_extensions=copy\n"
            "[any]\norganizationName=optional\n"
        )

    def issue(self, folder, *, until="20991231000000Z", uses="serverAuth,clientAuth", trusting=None):
        """Fills a folder as KVFERRY_TLS_DIR wants it, and returns its path as text."""
        folder.mkdir(exist_ok=True)
        extensions = "-addext", f"extendedKeyUsage={uses}", "-addext", "subjectAltName=IP:127.0.0.1"
        request = _openssl(
            "req", "-new", *_KEY, "-subj", "/O=test", *extensions, "-keyout", folder / "tls.key"
        )
        signer = "-config", self._config, "-cert", self.certificate, "-keyfile", self._key
        dates = "-startdate", "20200101000000Z", "-enddate", until
        (folder / "tls.crt").write_bytes(
            _openssl("ca", "-batch", *signer, *dates, "-in", "/dev/stdin", text=request)
        )
        (folder / "ca.crt").write_bytes((trusting or self).certificate.read_bytes())
        return str(folder)
