#include "cuda/scratch.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "cuda/capture.h"

#define POOL_KEEPS (UINT64_C(512) << 20) /* bytes that the pool holds on to between calls */
#define SMALLEST_BLOCK ((size_t)2 << 20) /* sizes double from here, which keeps blocks few */

/* ---- Blocks ---- */

typedef struct sd_scratch_block {
    struct sd_scratch_block *next;
    void *memory;
    size_t bytes;
    int device;
    unsigned long long context;
    atomic_bool taken;
    cudaStream_t stream;   /* of its latest use */
    cudaEvent_t finished;  /* follows its latest use outside a graph */
    atomic_ullong capture; /* the capture whose graph holds it, or 0 */
} block;

/* A graph may outlive the softdot context that it was captured with, so the process owns blocks. */
static block *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

/* Sets `id` to 0 if the stream is not being captured. */
static cudaError_t find_capture(cudaStream_t stream, unsigned long long *id, cudaGraph_t *graph) {
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
#if CUDART_VERSION >= 13000
    const cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &status, id, graph, NULL, NULL, NULL);
#else
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, id, graph, NULL, NULL);
#endif
    *id = status == cudaStreamCaptureStatusActive ? *id + 1 : 0;
    return error;
}

/* Work on one stream runs in order, within a graph or outside all graphs. Any other work needs a
 * block that is idle: waiting for one would tie the two streams together. */
static bool can_serve(block *b, cudaStream_t stream, unsigned long long capture) {
    if (atomic_load(&b->taken))
        return false;
    const unsigned long long holder = atomic_load(&b->capture);
    if (holder == capture && b->stream == stream)
        return true;
    return holder == 0 && cudaEventQuery(b->finished) == cudaSuccess;
}

static cudaError_t add_block(int device, unsigned long long context, size_t bytes, block **made) {
    block *b = malloc(sizeof *b);
    if (!b)
        return cudaErrorMemoryAllocation;
    *b = (block){blocks, NULL, SMALLEST_BLOCK, device, .context = context};
    while (b->bytes < bytes)
        b->bytes *= 2;
    cudaError_t error = cudaEventCreateWithFlags(&b->finished, cudaEventDisableTiming);
    if (error == cudaSuccess && (error = cudaMalloc(&b->memory, b->bytes)) != cudaSuccess)
        cudaEventDestroy(b->finished);
    if (error == cudaSuccess)
        *made = blocks = b;
    else
        free(b);
    return error;
}

static void CUDART_CB release_from_graph(void *held) {
    atomic_store(&((block *)held)->capture, 0);
}

/* The graph can be launched at any time, so the block is its own until it is destroyed. */
static cudaError_t give_to_graph(block *b, unsigned long long capture, cudaGraph_t graph) {
    cudaUserObject_t object;
    cudaError_t error =
        cudaUserObjectCreate(&object, b, release_from_graph, 1, cudaUserObjectNoDestructorSync);
    if (error != cudaSuccess)
        return error;
    atomic_store(&b->capture, capture);
    error = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
    if (error != cudaSuccess)
        cudaUserObjectRelease(object, 1);
    return error;
}

static cudaError_t take_block(int device, unsigned long long context, size_t bytes,
                              cudaStream_t stream, sd_scratch *scratch) {
    unsigned long long capture = 0;
    cudaGraph_t graph = NULL;
    cudaError_t error = find_capture(stream, &capture, &graph);
    if (error != cudaSuccess)
        return error;
    pthread_mutex_lock(&blocks_lock);
    block *b = blocks;
    while (b && !(b->context == context && b->bytes >= bytes && can_serve(b, stream, capture)))
        b = b->next;
    if (!b)
        error = add_block(device, context, bytes, &b);
    /* Two streams can have one handle: per-thread ones, or one made after the other's end. */
    if (error == cudaSuccess && !capture)
        error = cudaStreamWaitEvent(stream, b->finished, 0);
    else if (error == cudaSuccess && atomic_load(&b->capture) != capture)
        error = give_to_graph(b, capture, graph);
    if (error == cudaSuccess) {
        b->stream = stream;
        atomic_store(&b->taken, true);
        *scratch = (sd_scratch){b->memory, b};
    }
    pthread_mutex_unlock(&blocks_lock);
    return error;
}

static cudaError_t return_block(block *b, cudaStream_t stream) {
    const cudaError_t error =
        atomic_load(&b->capture) ? cudaSuccess : cudaEventRecord(b->finished, stream);
    atomic_store(&b->taken, false);
    return error;
}

static void free_spare_blocks(int device) {
    pthread_mutex_lock(&blocks_lock);
    for (block **link = &blocks; *link;) {
        block *b = *link;
        if (b->device != device || atomic_load(&b->taken) || atomic_load(&b->capture)) {
            link = &b->next;
            continue;
        }
        *link = b->next;
        cudaEventSynchronize(b->finished);
        cudaEventDestroy(b->finished);
        cudaFree(b->memory);
        free(b);
    }
    pthread_mutex_unlock(&blocks_lock);
}

/* ---- The pool ---- */

static cudaError_t create_pool(sd_scratch_source *source) {
    const struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = source->device}};
    uint64_t keep = POOL_KEEPS;
    const cudaError_t error = cudaMemPoolCreate(&source->pool, &properties);
    return error == cudaSuccess
               ? cudaMemPoolSetAttribute(source->pool, cudaMemPoolAttrReleaseThreshold, &keep)
               : error;
}

/* ---- Either ---- */

void sd_open_scratch_source(sd_scratch_source *source, int device, bool pools) {
    *source = (sd_scratch_source){.device = device, .pools = pools};
    pthread_mutex_init(&source->lock, NULL);
}

void sd_close_scratch_source(sd_scratch_source *source) {
    if (source->pool)
        cudaMemPoolDestroy(source->pool); /* takes effect once queued work has freed its scratch */
    if (source->used_blocks) {
        const enum cudaStreamCaptureMode mode = sd_relax_capture();
        free_spare_blocks(source->device);
        sd_restore_capture(mode);
    }
    pthread_mutex_destroy(&source->lock);
}

cudaError_t sd_take_scratch(sd_scratch_source *source, unsigned long long context, size_t bytes,
                            cudaStream_t stream, sd_scratch *scratch) {
    const enum cudaStreamCaptureMode mode = sd_relax_capture();
    pthread_mutex_lock(&source->lock);
    cudaError_t error = source->pools && !source->pool ? create_pool(source) : cudaSuccess;
    source->used_blocks = !source->pools;
    pthread_mutex_unlock(&source->lock);
    *scratch = (sd_scratch){NULL, NULL};
    if (error == cudaSuccess)
        error = source->pools
                    ? cudaMallocFromPoolAsync(&scratch->memory, bytes, source->pool, stream)
                    : take_block(source->device, context, bytes, stream, scratch);
    sd_restore_capture(mode);
    return error;
}

cudaError_t sd_return_scratch(sd_scratch scratch, cudaStream_t stream) {
    const enum cudaStreamCaptureMode mode = sd_relax_capture();
    const cudaError_t error =
        scratch.block ? return_block(scratch.block, stream) : cudaFreeAsync(scratch.memory, stream);
    sd_restore_capture(mode);
    return error;
}
