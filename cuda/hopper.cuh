/* Hopper's clusters and warpgroup products. */
#ifndef SOFTDOT_CUDA_HOPPER_CUH
#define SOFTDOT_CUDA_HOPPER_CUH

#include "cuda/barrier.cuh"

#if SD_HOPPER
namespace sd {

constexpr int warpgroup_threads = 128;

SD_DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/* Orders nothing. It only keeps shared memory alive until every block is through with it. */
SD_DEVICE void leave_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
                     : "memory");
}

SD_DEVICE float4 load_from_peer(const float *shared, int rank) {
    float4 v;
    asm volatile("{ .reg .u32 from;\n"
                 "mapa.shared::cluster.u32 from, %4, %5;\n"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [from]; }"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(shared_address(shared)), "r"(rank));
    return v;
}

/* Describes 16 values of K for each of `columns` columns, stored as [2][columns][8] bf16. */
SD_DEVICE uint64_t describe_columns(const void *shared, int columns) {
    constexpr uint64_t between_eight_columns = 128 / 16;
    return (shared_address(shared) & 0x3FFFF) >> 4 | static_cast<uint64_t>(columns) << 16 |
           between_eight_columns << 32;
}

/* The same for lines of 64 values that the copy engine has swizzled. The next 16 are 2 further. */
SD_DEVICE uint64_t describe_swizzled(const void *shared) {
    constexpr uint64_t between_eight_columns = 1024 / 16;
    return (shared_address(shared) & 0x3FFFF) >> 4 | between_eight_columns << 32 |
           uint64_t{1} << 62;
}

/* The same for lines that hold 64 columns each, one for each value of K. The next 16 values of K
 * are 128 further, and the next 64 columns are `bytes` further. */
SD_DEVICE uint64_t describe_swizzled_across(const void *shared, int bytes) {
    return describe_swizzled(shared) | static_cast<uint64_t>(bytes / 16) << 16;
}

SD_DEVICE void prefetch_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* True in one lane of a whole warp. */
SD_DEVICE bool is_elected() {
    uint32_t elected;
    asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* The warpgroups of a block can trade registers. */
template <int Count>
SD_DEVICE void lower_registers_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
SD_DEVICE void raise_registers_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/* Must lie on the way from ordinary stores to shared memory to the products that read them. */
SD_DEVICE void show_to_tensor_cores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

SD_DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

SD_DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
SD_DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/* Keeps the compiler from moving uses of the first `Count` sums across a wait. */
template <int Count>
SD_DEVICE void pin(float *sum) {
#pragma unroll
    for (int i = 0; i < Count; i++)
        asm volatile("" : "+f"(sum[i])::"memory");
}

#define SD_EIGHT_SUMS(at)                                                                          \
    "+f"(c[at]), "+f"(c[(at) + 1]), "+f"(c[(at) + 2]), "+f"(c[(at) + 3]), "+f"(c[(at) + 4]),       \
        "+f"(c[(at) + 5]), "+f"(c[(at) + 6]), "+f"(c[(at) + 7])
#define SD_SUMS_8 SD_EIGHT_SUMS(0)
#define SD_SUMS_16 SD_SUMS_8, SD_EIGHT_SUMS(8)
#define SD_SUMS_24 SD_SUMS_16, SD_EIGHT_SUMS(16)
#define SD_SUMS_32 SD_SUMS_24, SD_EIGHT_SUMS(24)
#define SD_SUMS_40 SD_SUMS_32, SD_EIGHT_SUMS(32)
#define SD_SUMS_48 SD_SUMS_40, SD_EIGHT_SUMS(40)
#define SD_SUMS_56 SD_SUMS_48, SD_EIGHT_SUMS(48)
#define SD_SUMS_64 SD_SUMS_56, SD_EIGHT_SUMS(56)
#define SD_SUMS_72 SD_SUMS_64, SD_EIGHT_SUMS(64)
#define SD_SUMS_80 SD_SUMS_72, SD_EIGHT_SUMS(72)
#define SD_SUMS_88 SD_SUMS_80, SD_EIGHT_SUMS(80)
#define SD_SUMS_96 SD_SUMS_88, SD_EIGHT_SUMS(88)
#define SD_SUMS_128                                                                                \
    SD_SUMS_96, SD_EIGHT_SUMS(96), SD_EIGHT_SUMS(104), SD_EIGHT_SUMS(112), SD_EIGHT_SUMS(120)
#define SD_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SD_NAMES_16 SD_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SD_NAMES_24 SD_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SD_NAMES_32 SD_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SD_NAMES_40 SD_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SD_NAMES_48 SD_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SD_NAMES_56 SD_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SD_NAMES_64 SD_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SD_NAMES_72 SD_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SD_NAMES_80 SD_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SD_NAMES_88 SD_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SD_NAMES_96 SD_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SD_NAMES_128                                                                               \
    SD_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, "     \
                "%109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, "   \
                "%122, %123, %124, %125, %126, %127"
#define SD_WGMMA(columns, sums, operands)                                                          \
    if constexpr (Columns == (columns))                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                                      \
                 "k16.f32.bf16.bf16 {" SD_NAMES_##sums "}, " operands ", 1, 1, 1, 0;"              \
                 : SD_SUMS_##sums                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

/* Starts c[64][Columns] += a[64][16] * b^T, with a in the warpgroup's registers. */
template <int Columns>
SD_DEVICE void start_product(float *c, const uint32_t (&a)[4], uint64_t b) {
    SD_WGMMA(16, 8, "{%8, %9, %10, %11}, %12");
    SD_WGMMA(32, 16, "{%16, %17, %18, %19}, %20");
    SD_WGMMA(48, 24, "{%24, %25, %26, %27}, %28");
    SD_WGMMA(64, 32, "{%32, %33, %34, %35}, %36");
    SD_WGMMA(80, 40, "{%40, %41, %42, %43}, %44");
    SD_WGMMA(96, 48, "{%48, %49, %50, %51}, %52");
    SD_WGMMA(112, 56, "{%56, %57, %58, %59}, %60");
    SD_WGMMA(128, 64, "{%64, %65, %66, %67}, %68");
    SD_WGMMA(144, 72, "{%72, %73, %74, %75}, %76");
    SD_WGMMA(160, 80, "{%80, %81, %82, %83}, %84");
    SD_WGMMA(176, 88, "{%88, %89, %90, %91}, %92");
    SD_WGMMA(192, 96, "{%96, %97, %98, %99}, %100");
}

#define SD_SHARED_WGMMA(columns, sums, operands)                                                   \
    if constexpr (Columns == (columns))                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                                      \
                 "k16.f32.bf16.bf16 {" SD_NAMES_##sums "}, " operands ";"                          \
                 : SD_SUMS_##sums                                                                  \
                 : "l"(a), "l"(b), "n"(int{AAcross}), "n"(int{BAcross}))

/* The same with a in shared memory too. Each operand may lie across K. */
template <int Columns, bool AAcross = false, bool BAcross = false>
SD_DEVICE void start_product(float *c, uint64_t a, uint64_t b) {
    SD_SHARED_WGMMA(64, 32, "%32, %33, 1, 1, 1, %34, %35");
    SD_SHARED_WGMMA(192, 96, "%96, %97, 1, 1, 1, %98, %99");
    SD_SHARED_WGMMA(256, 128, "%128, %129, 1, 1, 1, %130, %131");
}

} // namespace sd
#endif

#endif
