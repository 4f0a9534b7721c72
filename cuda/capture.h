/* Calls that set something up, while a graph is being captured. */
#ifndef SOFTDOT_CUDA_CAPTURE_H
#define SOFTDOT_CUDA_CAPTURE_H

#include <cuda_runtime_api.h>

/* A capture under way, on this thread or another, forbids allocating memory and loading code unless
 * the thread is in the relaxed mode. Returns the mode to restore. */
static inline enum cudaStreamCaptureMode sd_relax_capture(void) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static inline void sd_restore_capture(enum cudaStreamCaptureMode mode) {
    cudaThreadExchangeStreamCaptureMode(&mode);
}

#endif
