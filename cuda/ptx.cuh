/* Instructions that CUDA C++ has no direct spelling for. Hopper's exist only in the sm_90a
 * machine code. In any other code they trap, so that a wrong plan cannot pass for a result. */
#ifndef SOFTDOT_CUDA_PTX_CUH
#define SOFTDOT_CUDA_PTX_CUH

#include <stdint.h>

#define SD_DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SD_HOPPER 1
#define SD_ON_HOPPER(...) __VA_ARGS__
#define SD_NEEDS_HOPPER(...) __VA_ARGS__
#else
#define SD_HOPPER 0
#define SD_ON_HOPPER(...)
#define SD_NEEDS_HOPPER(...) __trap()
#endif

/* For a lambda that is too large for the compiler to inline unasked. */
#define SD_INLINED __attribute__((always_inline))

namespace sd {

constexpr bool on_hopper = SD_HOPPER;
constexpr unsigned all_lanes = 0xFFFFFFFF;

SD_DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

SD_DEVICE char *dynamic_shared() {
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<char *>(dynamic_shared_memory);
}

/* Hides where a value came from. The compiler would otherwise keep its ingredients in registers,
 * or values that it once derived from it. */
template <class T>
SD_DEVICE T opaque(T value) {
    asm volatile("" : "+r"(value));
    return value;
}

SD_DEVICE float opaque(float value) {
    asm volatile("" : "+f"(value));
    return value;
}

/* For a pointer that was kept in memory, where the compiler loses track of what it points to. */
template <class T>
SD_DEVICE T *global(T *pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

SD_DEVICE void prefetch_to_l2(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/* The same for the whole 16-byte pieces of a run, on GPUs that have one instruction for it. */
SD_DEVICE void prefetch_run([[maybe_unused]] const char *start, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    const int head = static_cast<int>(-reinterpret_cast<uintptr_t>(start) % 16);
    if (bytes - head >= 16)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + head),
                     "r"((bytes - head) & -16));
#endif
}

/* Within 2 units in the last place; results below 2^-126 are zero. */
SD_DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Within 1 unit in the last place. */
SD_DEVICE float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Rounds to nearest even, and saturates. The first value is the lowest byte. */
SD_DEVICE uint32_t four_e4m3([[maybe_unused]] float a, [[maybe_unused]] float b,
                             [[maybe_unused]] float c, [[maybe_unused]] float d) {
    uint32_t codes = 0;
    SD_NEEDS_HOPPER(asm("{ .reg .b16 low, high;\n"
                        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
                        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
                        "mov.b32 %0, {low, high}; }"
                        : "=r"(codes)
                        : "f"(a), "f"(b), "f"(c), "f"(d)));
    return codes;
}

/* __byte_perm, in which adding 8 to an index repeats that byte's top bit eight times. */
SD_DEVICE uint32_t permute_with_signs(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
    return result;
}

/* fmaxf in which a NaN wins, and comes out positive. */
SD_DEVICE float max_or_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

SD_DEVICE float min_or_nan(float a, float b) {
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
}

/* __syncthreads for a block whose warps run different code. */
SD_DEVICE void meet_block() {
    asm volatile("barrier.sync 1;" ::: "memory");
}

/* ---- Asynchronous copies ---- */

SD_DEVICE void copy_16_async(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* Also has L2 fetch the 256 bytes around, which neighbouring blocks are about to want. */
SD_DEVICE void copy_16_ahead(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* Reads only `bytes` of a word, and makes up the four with zeros. L2 fetches the 64 around. */
SD_DEVICE void copy_4_ahead(void *shared, const void *global, int bytes) {
    asm volatile(
        "cp.async.ca.shared.global.L2::64B [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes)
        : "memory");
}

SD_DEVICE void copy_4_async(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* How L2 is to treat what a copy reads. What is read once replaces its like, and so neither evicts
 * other data nor waits for that to be written back. */
SD_DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return read_once ? first : normal;
}

SD_DEVICE void copy_16_async(uint32_t shared, const void *global, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared),
                 "l"(global), "l"(policy)
                 : "memory");
}

/* Reads only `bytes`, and makes up the 16 with zeros. */
SD_DEVICE void copy_16_async(uint32_t shared, const void *global, uint64_t policy, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3, %2;" ::"r"(shared),
                 "l"(global), "l"(policy), "r"(bytes)
                 : "memory");
}

SD_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* ---- Clusters ---- */

/* Receives values from the blocks of a cluster, once. One thread of a block calls expect. Every
 * thread of the cluster then calls open_all, wait_for_peers before the first send, and wait_for_all
 * before reading. A block cannot exit while a value is on its way to it, since it waits for them
 * all. This avoids a second cluster barrier, whose release is a fence across the whole GPU. */
struct mailbox {
    uint64_t barrier;

    SD_DEVICE void expect([[maybe_unused]] int values) {
        SD_NEEDS_HOPPER(
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                         "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                         "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
                         "r"(values * 8)
                         : "memory"));
    }

    /* For another phase, once this thread has seen the one before end. */
    SD_DEVICE void expect_again([[maybe_unused]] int values) {
        SD_NEEDS_HOPPER(asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                                         shared_address(&barrier)),
                                     "r"(values * 8)
                                     : "memory"));
    }

    static SD_DEVICE void open_all() {
        __syncwarp();
        SD_NEEDS_HOPPER(asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"));
    }

    static SD_DEVICE void wait_for_peers() {
        SD_NEEDS_HOPPER(asm volatile("barrier.cluster.wait.aligned;" ::: "memory"));
    }

    /* Writes to the same shared-memory address in block `rank`. */
    SD_DEVICE void send([[maybe_unused]] float2 *shared, [[maybe_unused]] int rank,
                        [[maybe_unused]] float2 value) {
        SD_NEEDS_HOPPER(
            asm volatile("{ .reg .u32 to, barrier; .reg .b64 value;\n"
                         "mapa.shared::cluster.u32 to, %0, %2;\n"
                         "mapa.shared::cluster.u32 barrier, %1, %2;\n"
                         "mov.b64 value, {%3, %4};\n"
                         "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 "
                         "[to], value, [barrier]; }" ::"r"(shared_address(shared)),
                         "r"(shared_address(&barrier)), "r"(rank), "f"(value.x), "f"(value.y)
                         : "memory"));
    }

    /* The same for what counts as two values. */
    SD_DEVICE void send([[maybe_unused]] float4 *shared, [[maybe_unused]] int rank,
                        [[maybe_unused]] float4 value) {
        SD_NEEDS_HOPPER(
            asm volatile("{ .reg .u32 to, barrier;\n"
                         "mapa.shared::cluster.u32 to, %0, %2;\n"
                         "mapa.shared::cluster.u32 barrier, %1, %2;\n"
                         "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                         "[to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(shared_address(shared)),
                         "r"(shared_address(&barrier)), "r"(rank), "f"(value.x), "f"(value.y),
                         "f"(value.z), "f"(value.w)
                         : "memory"));
    }

    SD_DEVICE void wait_for_all([[maybe_unused]] int parity = 0) {
#if SD_HOPPER
        for (uint32_t done = 0; !done;)
            asm volatile("{ .reg .pred p;\n"
                         "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(shared_address(&barrier)), "r"(parity)
                         : "memory");
        __syncwarp();
#else
        __trap();
#endif
    }
};

/* ---- Kernels that overlap on a stream ---- */

SD_DEVICE void let_next_kernel_start() {
    SD_ON_HOPPER(asm volatile("griddepcontrol.launch_dependents;"));
}

SD_DEVICE void wait_for_previous_kernel() {
    SD_ON_HOPPER(asm volatile("griddepcontrol.wait;" ::: "memory"));
}

/* For a kernel that needs nothing from the one before it. It may run beside that one, but does not
 * end first, so whatever waits for it has waited for both. */
struct runs_alongside {
    SD_DEVICE runs_alongside() { let_next_kernel_start(); }

    SD_DEVICE ~runs_alongside() {
        if ((threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0)
            wait_for_previous_kernel();
    }
};

/* ---- Tensor cores ---- */

/* Loads 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the row addresses of matrix i. */
SD_DEVICE void load_matrices(uint32_t (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* c[16][8] += a[16][16] * b[8][16]^T, in bf16. */
SD_DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

} // namespace sd

#endif
