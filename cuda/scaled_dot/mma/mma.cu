/* Scaled dot on bf16 tensor cores, decoding as it goes. Every MX value is exact in bf16, and so is
 * every product of two in f32. Some warps of a block decode A, some decode B, and the rest multiply
 * the step of K before. */
#include "cuda/scaled_dot/gating.cuh"
#include "cuda/scaled_dot/mma/tile.cuh"

namespace sd {
namespace {

/* Tensor cores cut their sums toward zero, and that bias grows with K. After this many steps the
 * sums move to ordinary f32 additions, which round. */
constexpr int steps_per_flush = 8;

/* A warp's part of C: Down x Across fragments of 16 x 8. */
template <int Down, int Across>
struct warp_tile {
    float sum[Down][Across][4] = {};

    /* Chunks `chunk` and `chunk + 1` of 16 rows. */
    static SD_DEVICE void load_a(uint32_t (&a)[4], const uint4 *tile, int row, int chunk) {
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
        load_matrices(a, tile + tile_slot(row + lane % 16, chunk + lane / 16));
    }

    /* Chunks `chunk` to `chunk + 3` of 8 rows. */
    static SD_DEVICE void load_b(uint32_t (&b)[4], const uint4 *tile, int row, int chunk) {
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
        load_matrices(b, tile + tile_slot(row + lane % 8, chunk + lane / 8));
    }

    SD_DEVICE void multiply(const uint4 *a_tile, int a_row, const uint4 *b_tile, int b_row) {
#pragma unroll
        for (int chunk = 0; chunk < tile_chunks; chunk += 4) {
            uint32_t a[4], b[Across][4];
#pragma unroll
            for (int j = 0; j < Across; j++)
                load_b(b[j], b_tile, b_row + 8 * j, chunk);
#pragma unroll
            for (int n = 0; n < 2 * Down; n++) {
                const int half = n / Down * 2, i = n % Down;
                load_a(a, a_tile, a_row + 16 * i, chunk + half);
#pragma unroll
                for (int j = 0; j < Across; j++)
                    mma_bf16(sum[i][j], a, b[j][half], b[j][half + 1]);
            }
        }
    }

    /* Adds the products of planes from the least significant up. Each loses its gain before it
     * meets another, or their sum could overflow where the result does not. The product of two
     * third planes is below 2^-28 of the result, and is left out. */
    static SD_DEVICE void multiply_planes(float (&to)[4], const uint32_t (&a)[most_planes][4],
                                          int a_planes, const uint32_t (&b)[most_planes][4],
                                          int b_planes, int half) {
        const uint32_t finite_a[4] = {finite_pair(a[0][0]), finite_pair(a[0][1]),
                                      finite_pair(a[0][2]), finite_pair(a[0][3])};
        float part[4] = {};
#pragma unroll
        for (int level = most_planes; level > 0; level--) {
#pragma unroll
            for (int i = 0; i < most_planes; i++) {
                const int j = level - i;
                if (j < 0 || j >= most_planes || i >= a_planes || j >= b_planes)
                    continue;
                const uint32_t b0 = b[j][half], b1 = b[j][half + 1];
                const float weight =
                    sd_float(sd_bits(1) - level * (sd_bits(plane_gain) - sd_bits(1)));
                float term[4] = {};
                mma_bf16(term, i ? a[i] : finite_a, j ? b0 : finite_pair(b0),
                         j ? b1 : finite_pair(b1));
#pragma unroll
                for (int e = 0; e < 4; e++)
                    part[e] = fmaf(term[e], weight, part[e]);
            }
        }
        mma_bf16(part, a[0], b[0][half], b[0][half + 1]);
#pragma unroll
        for (int e = 0; e < 4; e++)
            to[e] += part[e];
    }

    SD_DEVICE void multiply(const uint4 *a_tile, int a_row, int a_planes, const uint4 *b_tile,
                            int b_row, int b_planes, int plane_slots) {
#pragma unroll 1
        for (int chunk = 0; chunk < tile_chunks; chunk += 4) {
            uint32_t a[most_planes][4] = {}, b[Across][most_planes][4] = {};
#pragma unroll
            for (int n = 0; n < Across * most_planes; n++)
                if (n % most_planes < b_planes)
                    load_b(b[n / most_planes][n % most_planes],
                           b_tile + n % most_planes * plane_slots, b_row + 8 * (n / most_planes),
                           chunk);
#pragma unroll
            for (int n = 0; n < 2 * Down; n++) {
                const int half = n / Down * 2, i = n % Down;
#pragma unroll
                for (int plane = 0; plane < most_planes; plane++)
                    if (plane < a_planes)
                        load_a(a[plane], a_tile + plane * plane_slots, a_row + 16 * i,
                               chunk + half);
#pragma unroll
                for (int j = 0; j < Across; j++)
                    multiply_planes(sum[i][j], a, a_planes, b[j], b_planes, half);
            }
        }
    }

    SD_DEVICE void move_to(warp_tile &total) {
#pragma unroll
        for (int n = 0; n < Down * Across * 4; n++) {
            float &value = sum[n / 4 / Across][n / 4 % Across][n % 4];
            total.sum[n / 4 / Across][n / 4 % Across][n % 4] += value;
            value = 0;
        }
    }
};

/* What the planes lack of a matrix's tensor scale. */
SD_DEVICE float rest_of(const sd_matrix &m, int64_t offset) {
    return sd_has_float_scales(&m) ? 1 : tensor_factors(m.tensor_scale, offset).rest;
}

template <int M, int N, int Warps, bool Planes>
SD_DEVICE void multiply_operands(const sd_mma_args &args, int64_t k, const stages &tiles,
                                 const int64_t *offset, const sd_work &w, float factor) {
    constexpr int warps_down = M >= 32 ? M / 32 : 1, warps_across = Warps / warps_down;
    const sd_dot_problem &p = args.p;
    const int warp = static_cast<int>(threadIdx.x) / SD_WARP;
    const int a_row = warp / warps_across * (M / warps_down),
              b_row = warp % warps_across * (N / warps_across);
    const int a_planes = sd_planes_in(&p.a), b_planes = sd_planes_in(&p.b);
    constexpr int down = M / warps_down / 16, across = N / warps_across / 8;
    warp_tile<down, across> recent, total;
    epilogue<2>(args.epilogue, offset, w).prefetch(static_cast<int>(threadIdx.x));
    for (int64_t step = 0; step * SD_MMA_DEPTH < k; step++) {
        const uint4 *a = tiles.at(step), *b = a + M * tile_chunks;
        meet_block();
        if constexpr (Planes) {
            total.multiply(a, a_row, a_planes, b, b_row, b_planes, tiles.plane_slots);
        } else {
            recent.multiply(a, a_row, b, b_row);
            if ((step + 1) % steps_per_flush == 0)
                recent.move_to(total);
        }
    }
    recent.move_to(total);
    const auto sum = [&](int i, int j) { return total.sum[i][j]; };
    if (p.gating.on) {
        gated_epilogue<2>(p.out, offset[SD_C_BIAS], p.gating, w, factor)
            .store_fragments<down, across>(a_row, b_row, sum);
        return;
    }
    const epilogue<2> out(args.epilogue, offset, w, factor);
    out.store_fragments<down, across>(a_row, b_row, out.bias_of_fragments<across>(b_row), sum);
}

/* Shared memory holds [stage][plane][M + N rows]. Warps multiply, then load A, then load B. */
template <int M, int N, int Warps, int AWarps, int BWarps, int Planes, bool Stored = false>
__global__ void __launch_bounds__((Warps + AWarps + BWarps) * SD_WARP)
    dot_mma(const __grid_constant__ sd_mma_args args) {
    extern __shared__ uint4 shared[];
    constexpr int plane_slots = (M + N) * tile_chunks;
    const sd_dot_problem &p = args.p;

    const sd_work w = sd_work_of(&args.schedule, blockIdx.x);
    if (w.rows == 0)
        return;
    const int64_t row = w.row, column = w.column;
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p.batch, args.first_batch + w.matrix, SD_DOT_VIEWS, offset);
    int64_t k = p.k;
    if (p.groups.along_k) {
        const int32_t *bounds = p.groups.bounds + args.first_batch + w.matrix;
        k = bounds[1] - bounds[0];
        offset[SD_A] += bounds[0] * p.a.unit_stride, offset[SD_B] += bounds[0] * p.b.unit_stride;
    }

    const stages a_tiles = {shared, plane_slots, Planes * plane_slots};
    const stages b_tiles = {shared + M * tile_chunks, plane_slots, Planes * plane_slots};
    const int a_thread = static_cast<int>(threadIdx.x) - Warps * SD_WARP,
              b_thread = a_thread - AWarps * SD_WARP;
    if (a_thread < 0)
        multiply_operands<M, N, Warps, (Planes > 1)>(
            args, k, a_tiles, offset + SD_C, w,
            Stored && p.k > 0
                ? rest_of(p.a, offset[SD_A_TENSOR_SCALE]) * rest_of(p.b, offset[SD_B_TENSOR_SCALE])
                : 1);
    else if constexpr (Stored) {
        static_assert(M == N && AWarps == BWarps);
        const bool is_a = b_thread < 0;
        load_stored<M, AWarps * SD_WARP>(
            sd_matrix_at(is_a ? &p.a : &p.b, offset + (is_a ? SD_A : SD_B)), is_a ? row : column,
            is_a ? p.m : p.n, is_a ? 0 : p.gating.half, k, is_a ? args.a_packed : args.b_packed,
            is_a ? a_thread : b_thread, is_a ? a_tiles : b_tiles);
    } else if (b_thread < 0)
        load_operand<M, AWarps * SD_WARP, (Planes > 1)>(p.a, offset + SD_A, row, p.m, 0, k,
                                                        args.a_packed, a_thread, a_tiles);
    else
        load_operand<N, BWarps * SD_WARP, (Planes > 1)>(
            p.b, offset + SD_B, column, p.n, p.gating.half, k, args.b_packed, b_thread, b_tiles);
}

} // namespace
} // namespace sd

const void *sd_mma_kernel(sd_cuda_kernel kernel) {
    using sd::dot_mma;
    return reinterpret_cast<const void *>(
        kernel == SD_CUDA_DOT_MMA_16X64    ? dot_mma<SD_MMA_16X64>
        : kernel == SD_CUDA_DOT_MMA_64X64  ? dot_mma<SD_MMA_64X64>
        : kernel == SD_CUDA_DOT_MMA_STORED ? dot_mma<SD_MMA_PLANES, true>
        : kernel == SD_CUDA_DOT_MMA_128X64 ? dot_mma<SD_MMA_128X64>
                                           : dot_mma<SD_MMA_PLANES>);
}
