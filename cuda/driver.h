/* What the CUDA driver can do and the runtime cannot. */
#ifndef SOFTDOT_CUDA_DRIVER_H
#define SOFTDOT_CUDA_DRIVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The `count` and `locate` of the backend table. */
int sd_cuda_count(char *why, size_t why_size);
int sd_cuda_locate(const void *pointer);

/* Writes a CUtensorMap of bytes, whose first axis is contiguous and whose others have `stride`. It
 * copies swizzled boxes, with rows of 64 or 128 bytes. False if refused. */
bool sd_cuda_map_bytes(void *map, const void *data, const uint64_t extent[4],
                       const uint64_t stride[3], const uint32_t box[4]);

/* Makes the context of `stream` current on this thread until the matching leave. For a default
 * stream that is the current context if it is on `device`, and else the device's primary one.
 * Unlike a pair of cudaSetDevice calls, this never creates a context on the device that was current
 * before.
 */
typedef struct sd_cuda_visit {
    void *previous; /* the context to restore */
    bool switched;
    unsigned long long context; /* a number that no other context of this process ever has */
} sd_cuda_visit;

/* Returns a cudaError_t. */
int sd_cuda_enter(int device, void *stream, sd_cuda_visit *visit);
void sd_cuda_leave(const sd_cuda_visit *visit);

/* The multiprocessors of the current context, or 0 if the driver cannot tell. */
int sd_cuda_context_multiprocessors(void);

#endif
