#include "cuda/scaled_dot/blas.h"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "backends/backend.h"

#define ROW_SCALES_SINCE 120900

// clang-format off
#define FUNCTIONS(X) \
    X(GetVersion) X(Create) X(Matmul) X(MatmulAlgoGetHeuristic) \
    X(MatmulDescCreate) X(MatmulDescDestroy) X(MatmulDescSetAttribute) \
    X(MatrixLayoutCreate) X(MatrixLayoutDestroy) X(MatrixLayoutSetAttribute) \
    X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy) X(MatmulPreferenceSetAttribute)
// clang-format on
#define DECLARE(name) __typeof__(cublasLt##name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define LOOK_UP(name) found = found && look_up(library, "cublasLt" #name, &lt.name);

static struct {
    FUNCTIONS(DECLARE)
    sd_library level;
    /* Never destroyed: destroying one waits for its device. */
    cublasLtHandle_t handles[SD_MAX_DEVICES];
} lt;

static bool look_up(void *library, const char *name, void *slot) {
    void *function = dlsym(library, name);
    memcpy(slot, &function, sizeof function);
    return function != NULL;
}

static void load(void) {
    char name[32];
    snprintf(name, sizeof name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    bool found = library != NULL;
    FUNCTIONS(LOOK_UP)
    if (found)
        lt.level = CUBLAS_VERSION >= ROW_SCALES_SINCE && lt.GetVersion() >= ROW_SCALES_SINCE
                       ? SD_LIBRARY_FP8
                       : SD_LIBRARY_BF16;
}

sd_library sd_blas_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return lt.level;
}

static cublasLtHandle_t current_handle(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int device = 0;
    if (cudaGetDevice(&device) != cudaSuccess)
        return NULL;
    pthread_mutex_lock(&lock);
    if (!lt.handles[device] && lt.Create(&lt.handles[device]) != CUBLAS_STATUS_SUCCESS)
        lt.handles[device] = NULL;
    cublasLtHandle_t handle = lt.handles[device];
    pthread_mutex_unlock(&lock);
    return handle;
}

/* cuBLASLt is column-major, so it computes C^T = B * A^T. Nonzero results are failures. */
typedef struct call {
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t b, a, c;
    cublasLtMatmulPreference_t preference;
} call;

#define SET(kind, object, attribute, type, value)                                                  \
    lt.kind##SetAttribute(object, attribute, &(type){value}, sizeof(type))

static bool lay_out(cublasLtMatrixLayout_t *layout, cudaDataType type, int unit, int64_t length,
                    int64_t lines, int64_t pitch, int64_t batch, int64_t batch_stride) {
    return !lt.MatrixLayoutCreate(layout, type, (uint64_t)length, (uint64_t)lines, pitch / unit) &&
           !SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
                (int32_t)batch) &&
           !SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
                batch > 1 ? batch_stride / unit : 0);
}

static bool lay_out_operand(cublasLtMatrixLayout_t *layout, const sd_dot_problem *p,
                            const sd_blas_operand *o, int64_t rows) {
    return lay_out(layout, o->row_scales ? CUDA_R_8F_E4M3 : CUDA_R_16BF, o->row_scales ? 1 : 2,
                   o->across ? rows : p->k, o->across ? p->k : rows, o->pitch, p->batch.count,
                   o->batch_stride);
}

static bool set_row_scales(const call *c, const sd_blas_operand *a, const sd_blas_operand *b) {
#if CUBLAS_VERSION >= ROW_SCALES_SINCE
    const int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    return !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t, mode) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t, mode) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, const void *,
                b->row_scales) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, const void *,
                a->row_scales);
#else
    (void)c, (void)a, (void)b;
    return false;
#endif
}

static bool describe(call *c, const sd_dot_problem *p, const sd_blas_operand *a,
                     const sd_blas_operand *b, size_t workspace_bytes) {
    const int unit = sd_unit_bytes(p->c_type);
    const int64_t pitch = p->m > 1 ? p->c_row_stride : sd_round_up(p->n * unit, 16);
    const uintptr_t starts =
        (uintptr_t)p->c | (uintptr_t)pitch | (uintptr_t)p->batch.stride[0][SD_C] | 256;
    const uint32_t alignment = (uint32_t)(starts & -starts);
    const uint32_t operands = 16;
    return !lt.MatmulDescCreate(&c->product, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
                b->across ? CUBLAS_OP_N : CUBLAS_OP_T) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
                a->across ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           (!a->row_scales || set_row_scales(c, a, b)) && lay_out_operand(&c->b, p, b, p->n) &&
           lay_out_operand(&c->a, p, a, p->m) &&
           lay_out(&c->c, unit == 4 ? CUDA_R_32F : CUDA_R_16BF, unit, p->n, p->m, pitch,
                   p->batch.count, p->batch.stride[0][SD_C]) &&
           !lt.MatmulPreferenceCreate(&c->preference) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
                workspace_bytes) &&
           /* The other ways to add up a split K round to C's type in between. */
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                uint32_t, operands) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                uint32_t, operands) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                uint32_t, alignment) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                uint32_t, alignment);
}

bool sd_blas_multiply(const sd_dot_problem *p, const sd_blas_operand *a, const sd_blas_operand *b,
                      const float *alpha, void *workspace, size_t workspace_bytes,
                      cudaStream_t stream) {
    /* Its first calls allocate and load code, which a graph capture forbids in other modes. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cublasLtHandle_t handle = current_handle();
    const float one = 1, zero = 0;
    call c = {.product = NULL};
    cublasLtMatmulHeuristicResult_t chosen;
    int count = 0;
    const bool queued = handle && describe(&c, p, a, b, workspace_bytes) &&
                        (!alpha || !SET(MatmulDesc, c.product, CUBLASLT_MATMUL_DESC_POINTER_MODE,
                                        int32_t, CUBLASLT_POINTER_MODE_DEVICE)) &&
                        !lt.MatmulAlgoGetHeuristic(handle, c.product, c.b, c.a, c.c, c.c,
                                                   c.preference, 1, &chosen, &count) &&
                        count == 1 &&
                        !lt.Matmul(handle, c.product, alpha ? alpha : &one, b->data, c.b, a->data,
                                   c.a, alpha ? alpha + 1 : &zero, p->c, c.c, p->c, c.c,
                                   &chosen.algo, workspace, workspace_bytes, stream);
    if (c.preference)
        lt.MatmulPreferenceDestroy(c.preference);
    const cublasLtMatrixLayout_t layouts[] = {c.a, c.b, c.c};
    for (int i = 0; i < 3; i++)
        if (layouts[i])
            lt.MatrixLayoutDestroy(layouts[i]);
    if (c.product)
        lt.MatmulDescDestroy(c.product);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return queued;
}

#else

sd_library sd_blas_load(void) {
    return SD_LIBRARY_NONE;
}

bool sd_blas_multiply(const sd_dot_problem *p, const sd_blas_operand *a, const sd_blas_operand *b,
                      const float *alpha, void *workspace, size_t workspace_bytes,
                      cudaStream_t stream) {
    (void)p, (void)a, (void)b, (void)alpha, (void)workspace, (void)workspace_bytes, (void)stream;
    return false;
}

#endif
