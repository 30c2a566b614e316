// Enough of libcuda, libcudart, libnvrtc and libcudnn for `jsk-dl doctor` to find an RTX 2080 Ti with a current
// driver, CUDA 9.1 and cuDNN 7.1.3.
#include <stddef.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
#ifdef STUB
// As the toolkit's stub of libcuda answers.
int cuDriverGetVersion(int* version) { return 34; }
int cuGetErrorName(int error, const char** name) { return 34; }
#else
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
#endif
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return strncpy(name, "GeForce RTX 2080 Ti", size), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = which == 75 ? 7 : 5, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuMemGetInfo_v2(size_t* left, size_t* total) { return *left = 10000ul << 20, *total = 11000ul << 20, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = 9010, 0; }
int nvrtcVersion(int* major, int* minor) { return *major = 9, *minor = 1, 0; }
size_t cudnnGetVersion(void) { return 7103; }
size_t cudnnGetCudartVersion(void) { return 9010; }
