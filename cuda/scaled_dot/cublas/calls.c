#include "cuda/scaled_dot/cublas/calls.h"

#define NOT_INSTALLED "cuBLASLt is not installed"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "backends/backend.h"
#include "cuda/capture.h"
#include "cuda/scaled_dot/cublas/faults.h"

#define ROW_SCALES_SINCE 120900
#define CANDIDATES 8 /* algorithms to ask for if the best is not safe */

// clang-format off
#define FUNCTIONS(X) \
    X(GetVersion) X(Create) X(Matmul) X(MatmulAlgoGetHeuristic) X(MatmulAlgoCheck) \
    X(MatmulAlgoConfigGetAttribute) X(MatmulAlgoConfigSetAttribute) \
    X(MatmulDescCreate) X(MatmulDescDestroy) X(MatmulDescSetAttribute) \
    X(MatrixLayoutCreate) X(MatrixLayoutDestroy) X(MatrixLayoutSetAttribute) \
    X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy) X(MatmulPreferenceSetAttribute)
// clang-format on
#define DECLARE(name) __typeof__(cublasLt##name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define LOOK_UP(name) found = found && look_up(library, "cublasLt" #name, &lt.name);

static struct {
    FUNCTIONS(DECLARE)
    sd_library level;
    int version;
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
    if (!found)
        return;
    lt.version = (int)lt.GetVersion();
    lt.level = CUBLAS_VERSION >= ROW_SCALES_SINCE && lt.version >= ROW_SCALES_SINCE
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
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t b, a, c;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulAlgo_t algorithm;
} call;

#define SET(kind, object, attribute, type, value)                                                  \
    lt.kind##SetAttribute(object, attribute, &(type){value}, sizeof(type))

static cudaDataType cuda_type_of(softdot_dtype type) {
    return type == SOFTDOT_E4M3  ? CUDA_R_8F_E4M3
           : type == SOFTDOT_F16 ? CUDA_R_16F
           : type == SOFTDOT_F32 ? CUDA_R_32F
                                 : CUDA_R_16BF;
}

static bool lay_out(cublasLtMatrixLayout_t *layout, softdot_dtype type, int64_t length,
                    int64_t lines, int64_t pitch, int64_t batch, int64_t batch_stride) {
    const int unit = sd_unit_bytes(type);
    return !lt.MatrixLayoutCreate(layout, cuda_type_of(type), (uint64_t)length, (uint64_t)lines,
                                  pitch / unit) &&
           !SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
                (int32_t)batch) &&
           !SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
                batch > 1 ? batch_stride / unit : 0);
}

static bool lay_out_operand(cublasLtMatrixLayout_t *layout, const sd_blas_product *product,
                            const sd_blas_operand *o, int64_t rows) {
    const sd_dot_problem *p = &product->p;
    return lay_out(layout, product->type, o->across ? rows : p->k, o->across ? p->k : rows,
                   o->pitch, p->batch.count, o->batch_stride);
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

static bool set_bias(const call *c, const void *bias) {
    return !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t,
                CUBLASLT_EPILOGUE_BIAS) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
}

static bool describe(call *c, const sd_gpu *gpu, const sd_blas_product *product) {
    const sd_dot_problem *p = &product->p;
    const sd_blas_operand *a = &product->a, *b = &product->b;
    const int unit = sd_unit_bytes(p->out.c.type);
    const int64_t pitch = p->m > 1 ? p->out.c.row_stride : sd_round_up(p->n * unit, 16);
    const uintptr_t starts =
        (uintptr_t)p->out.c.data | (uintptr_t)pitch | (uintptr_t)p->batch.stride[0][SD_C] | 256;
    const uint32_t alignment = (uint32_t)(starts & -starts);
    const uint32_t operands = 16;
    /* Environment variables could otherwise send f32 through TF32 or an emulation. */
    const cublasComputeType_t arithmetic =
        product->type == SOFTDOT_F32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
    return !lt.MatmulDescCreate(&c->product, arithmetic, CUDA_R_32F) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
                b->across ? CUBLAS_OP_N : CUBLAS_OP_T) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
                a->across ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t,
                gpu->multiprocessors) &&
           (!product->alpha || !SET(MatmulDesc, c->product, CUBLASLT_MATMUL_DESC_POINTER_MODE,
                                    int32_t, CUBLASLT_POINTER_MODE_DEVICE)) &&
           (!p->out.bias.data || sd_adds_to_c(p) || set_bias(c, p->out.bias.data)) &&
           (!a->row_scales || set_row_scales(c, a, b)) &&
           lay_out_operand(&c->b, product, b, p->n) && lay_out_operand(&c->a, product, a, p->m) &&
           lay_out(&c->c, p->out.c.type, p->n, p->m, pitch, p->batch.count,
                   p->batch.stride[0][SD_C]) &&
           !lt.MatmulPreferenceCreate(&c->preference) &&
           !SET(MatmulPreference, c->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
                product->workspace_bytes) &&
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

static bool read_setting(const cublasLtMatmulAlgo_t *algorithm,
                         cublasLtMatmulAlgoConfigAttributes_t attribute, int32_t *value) {
    size_t written;
    return !lt.MatmulAlgoConfigGetAttribute(algorithm, attribute, value, sizeof *value, &written);
}

/* The blocks of a cluster shape, or for an unusual one the most that it can have. */
static int cluster_blocks(uint16_t shape) {
    switch (shape) {
    case CUBLASLT_CLUSTER_SHAPE_AUTO:
    case CUBLASLT_CLUSTER_SHAPE_1x1x1: return 1;
    case CUBLASLT_CLUSTER_SHAPE_1x2x1:
    case CUBLASLT_CLUSTER_SHAPE_2x1x1: return 2;
    case CUBLASLT_CLUSTER_SHAPE_1x4x1:
    case CUBLASLT_CLUSTER_SHAPE_2x2x1:
    case CUBLASLT_CLUSTER_SHAPE_4x1x1: return 4;
    case CUBLASLT_CLUSTER_SHAPE_1x8x1:
    case CUBLASLT_CLUSTER_SHAPE_2x4x1:
    case CUBLASLT_CLUSTER_SHAPE_4x2x1:
    case CUBLASLT_CLUSTER_SHAPE_8x1x1: return 8;
    default: return SD_LARGEST_CLUSTER;
    }
}

/* In a green context, cuBLASLt offers clusters that only the whole GPU can run. */
static bool fits_context(const call *c, const sd_gpu *gpu) {
    uint16_t shape = CUBLASLT_CLUSTER_SHAPE_AUTO;
    size_t written;
    return !lt.MatmulAlgoConfigGetAttribute(&c->algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
                                            &shape, sizeof shape, &written) &&
           (gpu->arch < 90 || cluster_blocks(shape) <= gpu->max_cluster);
}

/* Keeps c->algorithm clear of faults.h, if need be with fewer splits of K. */
static bool make_safe(call *c, const sd_gpu *gpu, const sd_blas_product *product) {
    int32_t id = 0, offered = 0;
    if (!read_setting(&c->algorithm, CUBLASLT_ALGO_CONFIG_ID, &id) ||
        !read_setting(&c->algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &offered) ||
        sd_blas_algorithm_is_unsafe(lt.version, gpu->generation, id))
        return false;
    const int64_t splits = sd_blas_safe_splits(product->p.k, sd_abs(offered));
    if (splits == sd_abs(offered))
        return true;
    cublasLtMatmulHeuristicResult_t checked;
    return !SET(MatmulAlgoConfig, &c->algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, int32_t,
                (int32_t)splits) &&
           !SET(MatmulAlgoConfig, &c->algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, uint32_t,
                splits > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                           : CUBLASLT_REDUCTION_SCHEME_NONE) &&
           !lt.MatmulAlgoCheck(c->handle, c->product, c->b, c->a, c->c, c->c, &c->algorithm,
                               &checked) &&
           checked.workspaceSize <= product->workspace_bytes;
}

static bool choose_among(call *c, const sd_gpu *gpu, const sd_blas_product *product, int most) {
    cublasLtMatmulHeuristicResult_t offers[CANDIDATES];
    int count = 0;
    if (lt.MatmulAlgoGetHeuristic(c->handle, c->product, c->b, c->a, c->c, c->c, c->preference,
                                  most, offers, &count))
        return false;
    for (int i = 0; i < count; i++) {
        c->algorithm = offers[i].algo;
        if (fits_context(c, gpu) && make_safe(c, gpu, product))
            return true;
    }
    return false;
}

/* The legacy stream cannot be asked about while a blocking one is being captured. */
static bool a_blocking_stream_is_captured(void) {
    enum cudaStreamCaptureStatus status;
    if (cudaStreamIsCapturing(cudaStreamLegacy, &status) == cudaSuccess)
        return false;
    cudaGetLastError();
    return true;
}

/* Returns what sd_blas_refusal does. Either way `c` must be closed. */
static const char *open_call(call *c, const sd_gpu *gpu, const sd_blas_product *product) {
    *c = (call){.handle = NULL};
    if (sd_blas_load() == SD_LIBRARY_NONE)
        return NOT_INSTALLED;
    if (product->a.row_scales && lt.level < SD_LIBRARY_FP8)
        return "FP8 products need cuBLASLt 12.9 or later";
    if (sd_blas_query_breaks_captures(lt.version) && a_blocking_stream_is_captured())
        return "cuBLASLt 13.5 and 13.6 would destroy the capture of a blocking stream";
    c->handle = current_handle();
    if (!c->handle)
        return "cuBLASLt failed to start";
    return describe(c, gpu, product) &&
                   (choose_among(c, gpu, product, 1) || choose_among(c, gpu, product, CANDIDATES))
               ? NULL
               : "cuBLASLt has no safe algorithm for this product";
}

static void close_call(const call *c) {
    if (c->preference)
        lt.MatmulPreferenceDestroy(c->preference);
    const cublasLtMatrixLayout_t layouts[] = {c->a, c->b, c->c};
    for (int i = 0; i < 3; i++)
        if (layouts[i])
            lt.MatrixLayoutDestroy(layouts[i]);
    if (c->product)
        lt.MatmulDescDestroy(c->product);
}

const char *sd_blas_refusal(const sd_gpu *gpu, const sd_blas_product *product) {
    const enum cudaStreamCaptureMode mode = sd_relax_capture();
    call c;
    const char *refusal = open_call(&c, gpu, product);
    close_call(&c);
    sd_restore_capture(mode);
    return refusal;
}

bool sd_blas_multiply(const sd_gpu *gpu, const sd_blas_product *product, cudaStream_t stream) {
    const float on_host[] = {1, sd_adds_to_c(&product->p) ? 1.0F : 0.0F};
    const float *alpha = product->alpha ? product->alpha : on_host;
    const enum cudaStreamCaptureMode mode = sd_relax_capture();
    call c;
    const bool queued =
        !open_call(&c, gpu, product) &&
        !lt.Matmul(c.handle, c.product, alpha, product->b.data, c.b, product->a.data, c.a,
                   alpha + 1, product->p.out.c.data, c.c, product->p.out.c.data, c.c, &c.algorithm,
                   product->workspace, product->workspace_bytes, stream);
    close_call(&c);
    sd_restore_capture(mode);
    return queued;
}

#else

sd_library sd_blas_load(void) {
    return SD_LIBRARY_NONE;
}

const char *sd_blas_refusal(const sd_gpu *gpu, const sd_blas_product *product) {
    (void)gpu, (void)product;
    return NOT_INSTALLED;
}

bool sd_blas_multiply(const sd_gpu *gpu, const sd_blas_product *product, cudaStream_t stream) {
    (void)gpu, (void)product, (void)stream;
    return false;
}

#endif
