/* A stand-in for libnvidia-ml.so.1. Each number is read from a file in $FAKE_NVML, so a test can change it at any time.
   Devices 0 to 7 are GPUs, and 10 and 11 are the MIG instances of GPU 0. The error codes are those of nvml.h. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

static int numbers(const char *name, long device, u64 *into, int most) {
    char path[4096];
    int count = 0;
    snprintf(path, sizeof path, "%s/%s-%ld", getenv("FAKE_NVML"), name, device);
    FILE *file = fopen(path, "r");
    while (file && count < most && fscanf(file, "%llu", into + count) == 1) count++;
    if (file) fclose(file);
    return count;
}
static u64 number(const char *name, long device) { u64 value = 0; numbers(name, device, &value, 1); return value; }
static int library(void) { while (number("hang", 0)) usleep(2000); return number("failure", 0); }

/* A handle is the device's number plus 1, as 0 would be NULL. */
#define DEVICE (handle - 1)
#define DIVIDED number("mig", DEVICE)
#define INSTANCE (DEVICE >= 10)

int nvmlInitWithFlags(unsigned flags) { return library(); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.95.05"); return library(); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = number("count", 0); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return number("error", index); }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    snprintf(text, size, "%s-%08lx-aaaa-bbbb-cccc-dddddddddddd", INSTANCE ? "MIG" : "GPU", 0x5EC0DE00 + DEVICE);
    return OK;
}
int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA H100 80GB HBM3%s", INSTANCE ? " MIG 1g.10gb" : "");
    return OK;
}
int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = DIVIDED, *pending = !*current;
    return INSTANCE ? INVALID_ARGUMENT : OK;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance) {
    *instance = 10 + index + 1;
    return index < 2 ? OK : NOT_FOUND;
}
int nvmlDeviceGetMemoryInfo_v2(long handle, Memory *memory) {
    if (memory->version != (sizeof(Memory) | 2 << 24)) return 25;
    memory->total = (INSTANCE ? 10ULL : 80ULL) << 30, memory->used = number("used", DEVICE);
    return DIVIDED ? NO_PERMISSION : OK;
}
int nvmlDeviceGetTotalEccErrors(long handle, unsigned uncorrected, unsigned aggregate, u64 *count) {
    *count = number(uncorrected ? "uncorrected" : "corrected", DEVICE) + 100 * aggregate;
    return INSTANCE ? INVALID_ARGUMENT : number("ecc_off", DEVICE) || (DIVIDED && !aggregate) ? NOT_SUPPORTED : OK;
}
static int processes(const char *name, long handle, unsigned *count, Process *into) {
    u64 pids[16];
    unsigned room = *count;
    *count = numbers(name, DEVICE, pids, 16);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < *count; index++) into[index].pid = pids[index];
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *into) {
    return processes("pids", handle, count, into);
}
int nvmlDeviceGetMPSComputeRunningProcesses_v3(long handle, unsigned *count, Process *into) {
    return processes("clients", handle, count, into);
}
