#include "cuda/driver.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>

#include "backends/backend.h"

#define GREEN_CONTEXTS_SINCE 12040

/* Entry points are looked up, not linked, so that the library loads where there is no driver. */
static struct {
    int count;
    char why[200];
    CUresult (*pointer_attributes)(unsigned, CUpointer_attribute *, void **, CUdeviceptr);
    CUresult (*get_context)(CUcontext *);
    CUresult (*set_context)(CUcontext);
    CUresult (*stream_context)(CUstream, CUcontext *);
    CUresult (*context_id)(CUcontext, unsigned long long *);
    __typeof__(cuTensorMapEncodeTiled) *encode_map;
#if CUDA_VERSION >= GREEN_CONTEXTS_SINCE
    __typeof__(cuCtxGetDevResource) *context_resource; /* NULL in an older driver */
#endif
} driver;

static cudaError_t look_up(const char *name, unsigned version, void *slot) {
    enum cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
    const cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, slot, version, cudaEnableDefault, &found);
#else
    (void)version;
    const cudaError_t error = cudaGetDriverEntryPoint(name, slot, cudaEnableDefault, &found);
#endif
    return error == cudaSuccess && found != cudaDriverEntryPointSuccess ? cudaErrorSymbolNotFound
                                                                        : error;
}

static void explain(cudaError_t error) {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (version == 0 || error == cudaErrorStubLibrary)
        snprintf(driver.why, sizeof driver.why, "no NVIDIA driver is installed");
    else if (error == cudaErrorInsufficientDriver)
        snprintf(driver.why, sizeof driver.why,
                 "the NVIDIA driver supports CUDA %d.%d, and this build needs CUDA %d",
                 version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    else if (error == cudaSuccess || error == cudaErrorNoDevice)
        snprintf(driver.why, sizeof driver.why, "the NVIDIA driver finds no device");
    else
        snprintf(driver.why, sizeof driver.why, "the NVIDIA driver failed to start: %s",
                 cudaGetErrorString(error));
}

static void start_driver(void) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    const struct {
        const char *name;
        void *slot;
    } needed[] = {{"cuPointerGetAttributes", &driver.pointer_attributes},
                  {"cuCtxGetCurrent", &driver.get_context},
                  {"cuCtxSetCurrent", &driver.set_context},
                  {"cuStreamGetCtx", &driver.stream_context},
                  {"cuCtxGetId", &driver.context_id},
                  {"cuTensorMapEncodeTiled", &driver.encode_map}};
    for (size_t i = 0; i < sizeof needed / sizeof needed[0] && error == cudaSuccess; i++)
        error = look_up(needed[i].name, 12000, needed[i].slot);
#if CUDA_VERSION >= GREEN_CONTEXTS_SINCE
    if (error == cudaSuccess &&
        look_up("cuCtxGetDevResource", GREEN_CONTEXTS_SINCE, &driver.context_resource)) {
        driver.context_resource = NULL;
        cudaGetLastError();
    }
#endif
    driver.count = error == cudaSuccess ? (int)sd_min(count, SD_MAX_DEVICES) : 0;
    if (driver.count == 0)
        explain(error);
}

static int device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_driver);
    return driver.count;
}

int sd_cuda_count(char *why, size_t why_size) {
    const int count = device_count();
    snprintf(why, why_size, "%s", driver.why);
    return count;
}

int sd_cuda_locate(const void *pointer) {
    if (device_count() == 0)
        return -1;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = -1;
    void *answers[] = {&type, &ordinal};
    if (driver.pointer_attributes(2, asked, answers, (CUdeviceptr)pointer) != CUDA_SUCCESS)
        return -1;
    return type == CU_MEMORYTYPE_DEVICE && ordinal < SD_MAX_DEVICES ? ordinal : -1;
}

bool sd_cuda_map_bytes(void *map, const void *data, const uint64_t extent[4],
                       const uint64_t stride[3], const uint32_t box[4]) {
    const uint32_t every[] = {1, 1, 1, 1};
    return device_count() > 0 &&
           driver.encode_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, (void *)data, extent, stride,
                             box, every, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* The driver's errors have the numbers of the runtime's. */
int sd_cuda_enter(int device, void *stream, sd_cuda_visit *visit) {
    CUcontext previous = NULL, wanted = NULL;
    int current = -1;
    driver.get_context(&previous);
    if (previous)
        cudaGetDevice(&current);
    *visit = (sd_cuda_visit){previous, current != device, 0};
    int error = (int)(visit->switched ? cudaSetDevice(device) : cudaSuccess);
    if (!error)
        error = (int)driver.stream_context(stream, &wanted);
    if (!error && wanted != previous) {
        visit->switched = true;
        error = (int)driver.set_context(wanted);
    }
    return error ? error : (int)driver.context_id(wanted, &visit->context);
}

void sd_cuda_leave(const sd_cuda_visit *visit) {
    if (visit->switched)
        driver.set_context(visit->previous);
}

int sd_cuda_context_multiprocessors(void) {
#if CUDA_VERSION >= GREEN_CONTEXTS_SINCE
    CUcontext context = NULL;
    CUdevResource resource = {.type = CU_DEV_RESOURCE_TYPE_INVALID};
    if (driver.context_resource && driver.get_context(&context) == CUDA_SUCCESS &&
        driver.context_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
        return (int)resource.sm.smCount;
#endif
    return 0;
}
