/* Preloaded, it slows large reads and writes of files down to 40 MB/s. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

static void take_time(size_t count) {
    if (count >= 1 << 20) usleep(count / 40);
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t offset) {
    take_time(count);
    return syscall(SYS_pread64, file, bytes, count, offset);
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    take_time(count);
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
