/* What the CPU can do at best, on as many threads as softdot uses. */
#include <string.h>

#include "bench/timing.h"

#ifdef __x86_64__
#include <immintrin.h>
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif

#define SMALLEST_SHARE 65536 /* bytes for which a thread is worth waking */

typedef void range_function(float *to, const float *from, const float *other, size_t floats);

static void in_parallel(const traffic *t, range_function *function) {
    const size_t lines = t->bytes / 64, most = t->bytes / SMALLEST_SHARE + 1;
    const size_t threads = (size_t)t->m->threads < most ? (size_t)t->m->threads : most;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (size_t i = 0; i < threads; i++) {
        const size_t begin = lines * i / threads * 16, end = lines * (i + 1) / threads * 16;
        function((float *)t->to + begin, (const float *)t->from + begin,
                 t->other ? (const float *)t->other + begin : NULL, end - begin);
    }
}

static void memcpy_range(float *to, const float *from, const float *other, size_t floats) {
    (void)other;
    memcpy(to, from, floats * sizeof *to);
}

WIDEST static void elementwise_range(float *to, const float *from, const float *other,
                                     size_t floats) {
#pragma omp simd
    for (size_t i = 0; i < floats; i++)
        to[i] = from[i] + (other ? other[i] : 1);
}

/* The same with stores that bypass the caches, where the processor has them. */
static void streaming_range(float *to, const float *from, const float *other, size_t floats) {
#ifdef __x86_64__
    for (size_t i = 0; i < floats; i += 4)
        _mm_stream_ps(to + i, _mm_add_ps(_mm_load_ps(from + i),
                                         other ? _mm_load_ps(other + i) : _mm_set1_ps(1)));
    _mm_sfence();
#else
    elementwise_range(to, from, other, floats);
#endif
}

WIDEST static void read_range(float *to, const float *from, const float *other, size_t floats) {
    (void)other;
    const uint32_t *words = (const void *)from;
    uint32_t all = 0;
#pragma omp simd reduction(^ : all)
    for (size_t i = 0; i < floats; i++)
        all ^= words[i];
    if (floats)
        memcpy(to, &all, sizeof all);
}

void cpu_memcpy(const void *job) {
    in_parallel(job, memcpy_range);
}
void cpu_elementwise(const void *job) {
    in_parallel(job, elementwise_range);
}
void cpu_streaming(const void *job) {
    in_parallel(job, streaming_range);
}
void cpu_read(const void *job) {
    in_parallel(job, read_range);
}

/* Twelve independent chains keep every multiplier busy. */
#define CHAINS 12
#define PEAK_FUNCTION(name, lanes, step)                                                           \
    static void name(int64_t multiplies) {                                                         \
        typedef float vector __attribute__((vector_size(4 * (lanes))));                            \
        static volatile float source = 0.5F;                                                       \
        const vector factor = (vector){0} + source;                                                \
        vector chain[CHAINS];                                                                      \
        for (int c = 0; c < CHAINS; c++)                                                           \
            chain[c] = factor + (float)c;                                                          \
        for (int64_t i = 0; i < multiplies; i += (int64_t)CHAINS * (lanes))                        \
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) chain[c] = (step);           \
        for (int c = 1; c < CHAINS; c++)                                                           \
            chain[0] += chain[c];                                                                  \
        volatile vector sink = chain[0];                                                           \
        (void)sink;                                                                                \
    }

PEAK_FUNCTION(peak_portable, 4, chain[c] * factor + factor)
#ifdef __x86_64__
__attribute__((target("avx2,fma")))
PEAK_FUNCTION(peak_avx2, 8, _mm256_fmadd_ps(chain[c], factor, factor))
    __attribute__((target("avx512f")))
    PEAK_FUNCTION(peak_avx512, 16, _mm512_fmadd_ps(chain[c], factor, factor))
#endif

        void cpu_fma_peak(const void *job) {
    const product *p = job;
    void (*peak)(int64_t) = peak_portable;
#ifdef __x86_64__
    if (strcmp(p->m->level, "avx2") == 0)
        peak = peak_avx2;
    if (strncmp(p->m->level, "avx512", 6) == 0 || strcmp(p->m->level, "amx") == 0)
        peak = peak_avx512;
#endif
    const int threads = p->m->threads;
#pragma omp parallel for num_threads(threads)
    for (int i = 0; i < threads; i++)
        peak(p->rows * p->columns * p->depth / threads);
}
