/* What can be learnt from the CUDA driver without creating a context on any device. */
#ifndef SOFTDOT_CUDA_DRIVER_H
#define SOFTDOT_CUDA_DRIVER_H

#include <stdbool.h>
#include <stddef.h>

/* The `count` and `locate` of the backend table. */
int sd_cuda_count(char *why, size_t why_size);
int sd_cuda_locate(const void *pointer);

/* Makes a device's primary context current on this thread until the matching leave. Unlike a pair
 * of cudaSetDevice calls, this never creates a context on the device that was current before. */
typedef struct sd_cuda_visit {
    void *previous; /* the context to restore */
    bool switched;
} sd_cuda_visit;

/* Returns a cudaError_t. */
int sd_cuda_enter(int device, sd_cuda_visit *visit);
void sd_cuda_leave(const sd_cuda_visit *visit);

#endif
