#include "cuda/survey.h"

#include "cuda/capture.h"
#include "cuda/driver.h"
#include "cuda/kernels.h"

void sd_open_survey(sd_survey *survey, const struct cudaDeviceProp *device, const sd_caps *caps) {
    /* cuBLASLt cannot be held to an older architecture. Whether it is there is found out later. */
    const bool library = caps->cublas && (caps->max_arch >= 90 || device->major < 9);
    *survey = (sd_survey){.whole = {.arch = caps->max_arch,
                                    .multiprocessors = device->multiProcessorCount,
                                    .max_cluster = 1,
                                    .shared_bytes = (int)device->sharedMemPerBlockOptin,
                                    .library = library ? SD_LIBRARY_FP8 : SD_LIBRARY_NONE,
                                    .generation = device->major,
                                    .pools = device->memoryPoolsSupported}};
    pthread_mutex_init(&survey->lock, NULL);
}

void sd_close_survey(sd_survey *survey) {
    pthread_mutex_destroy(&survey->lock);
}

/* For blocks that each fill a multiprocessor, so that the answer holds for every kernel. */
static cudaError_t find_max_cluster(sd_gpu *gpu) {
    const void *probe = sd_probe_kernel();
    const cudaLaunchConfig_t config = {.gridDim = {SD_LARGEST_CLUSTER, 1, 1},
                                       .blockDim = {SD_WARP, 1, 1},
                                       .dynamicSmemBytes = (size_t)gpu->shared_bytes};
    cudaError_t error =
        cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu->shared_bytes);
    if (error == cudaSuccess)
        error = cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    if (error == cudaSuccess)
        error = cudaOccupancyMaxPotentialClusterSize(&gpu->max_cluster, probe, &config);
    gpu->max_cluster = (int)sd_max(sd_min(gpu->max_cluster, SD_LARGEST_CLUSTER), 1);
    return error;
}

static cudaError_t ask(sd_gpu *gpu) {
    struct cudaFuncAttributes loaded;
    const cudaError_t error = cudaFuncGetAttributes(&loaded, sd_probe_kernel());
    if (error != cudaSuccess)
        return error;
    if (loaded.maxThreadsPerBlock != SD_PROBE_THREADS(true))
        gpu->arch = 80;
    const int multiprocessors = sd_cuda_context_multiprocessors();
    if (multiprocessors > 0)
        gpu->multiprocessors = multiprocessors;
    return gpu->arch >= 90 ? find_max_cluster(gpu) : cudaSuccess;
}

cudaError_t sd_survey_context(sd_survey *survey, unsigned long long context, sd_gpu *gpu) {
    cudaError_t error = cudaSuccess;
    pthread_mutex_lock(&survey->lock);
    const int count = (int)sd_min(survey->surveyed, SD_SURVEYED_CONTEXTS);
    int slot = 0;
    while (slot < count && survey->known[slot].context != context)
        slot++;
    *gpu = slot < count ? survey->known[slot].gpu : survey->whole;
    if (slot == count) {
        const enum cudaStreamCaptureMode mode = sd_relax_capture();
        error = ask(gpu);
        sd_restore_capture(mode);
    }
    if (slot == count && error == cudaSuccess) {
        slot = (int)(survey->surveyed++ % SD_SURVEYED_CONTEXTS);
        survey->known[slot].context = context;
        survey->known[slot].gpu = *gpu;
    }
    pthread_mutex_unlock(&survey->lock);
    return error;
}
