/* Scaled dot on Hopper. The weights, an MX operand, are copied from where they lie and decoded in
 * the registers of the warps that multiply them. The tokens, the other operand, come from a bf16
 * panel (tokens.cu).
 *
 * A block has 128 rows of weights, `Columns` columns of the panel, and a part of K. The parts form
 * a cluster, and are added in the order of their ranks. A step is four blocks of K, and a thread
 * takes one whole block of two rows, so it needs one scale a row. That is not the order in which
 * tensor cores take K; the panel is written to match. */
#include "cuda/hopper.cuh"
#include "cuda/scaled_dot/block.cuh"
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {
namespace {

#if SD_HOPPER
/* Tensor cores cut their sums toward zero, and that bias grows with K. After this many steps the
 * sums move to ordinary f32 additions, which round. */
constexpr int steps_per_flush = 8;
constexpr int warps = SD_WGMMA_THREADS / SD_WARP;

/* Of the block's rows, the two whose fragments and sums this thread holds. */
SD_DEVICE int own_row(int r) {
    return static_cast<int>(threadIdx.x / SD_WARP * 16 + threadIdx.x % SD_WARP / 4) + 8 * r;
}

/* The steps on their way through shared memory. A stage holds a box of weights, then the panel's.
 */
template <softdot_dtype Type, int Columns>
struct step_ring {
    static constexpr int bits = bits_of<Type>, row_bytes = SD_STEP_DEPTH / 8 * bits;
    static constexpr int weight_bytes = SD_WGMMA_ROWS * row_bytes,
                         token_bytes = Columns * SD_STEP_DEPTH * 2;
    static constexpr int bytes = weight_bytes + token_bytes;

    const sd_wgmma_args &a;
    const sd_work &w;
    char *base = dynamic_shared() + (-shared_address(dynamic_shared()) & (SD_SWIZZLE_BYTES - 1));
    int slot = 0, parity = 0; /* of the step at hand */

    static SD_DEVICE phase_barrier &barrier(bool full, int of_slot) {
        __shared__ phase_barrier all[2][SD_MOST_STAGES];
        return all[full][of_slot];
    }

    SD_DEVICE void copy_weights(int step, int to) const {
        barrier(true, to).copy_box(base + to * bytes, &a.weight_map,
                                   (w.first_step + step) * row_bytes, static_cast<int>(w.column),
                                   a.batch_stride[SD_B] ? w.matrix : 0, cache_policy(a.read_once));
    }

    SD_DEVICE void copy_tokens(int step, int to) const {
        const int64_t index =
            static_cast<int64_t>(w.row_tile) * a.panel.steps + w.first_step + step;
        barrier(true, to).copy(base + to * bytes + weight_bytes,
                               a.panel.data + w.matrix * a.panel.batch_stride + index * token_bytes,
                               token_bytes);
    }

    /* The first weights are on their way while the kernel before this one writes the panel. More of
     * them would only hold up that kernel's own loads. */
    SD_DEVICE step_ring(const sd_wgmma_args &args, const sd_work &work) : a(args), w(work) {
        constexpr int early = 256 / row_bytes;
        static_assert(SD_MOST_STAGES <= warps);
        const int step = static_cast<int>(threadIdx.x) / SD_WARP;
        const bool starts = threadIdx.x % SD_WARP == 0 && step < min(a.stages, w.steps);
        if (starts) {
            barrier(true, step).init(1);
            barrier(false, step).init(warps);
            show_to_tensor_cores();
            barrier(true, step).expect(bytes);
            if (step < early)
                copy_weights(step, step);
        }
        __syncthreads();
        wait_for_previous_kernel();
        if (starts) {
            copy_tokens(step, step);
            if (step >= early)
                copy_weights(step, step);
        }
        __syncwarp();
    }

    /* Waits for the step at hand, and gives its tokens. */
    SD_DEVICE uint64_t take() const {
        barrier(true, slot).wait(parity);
        return describe_columns(base + slot * bytes + weight_bytes, Columns);
    }

    /* Rows of 128 bytes arrive swizzled, which keeps these reads free of bank conflicts. */
    SD_DEVICE mx_block<Type> read(int r) const {
        constexpr int piece_words = bits == 6 ? 2 : 4;
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
        const char *row = base + slot * bytes + own_row(r) * row_bytes;
        mx_block<Type> own;
#pragma unroll
        for (int first = 0; first < bits; first += piece_words) {
            pack<SOFTDOT_F32, piece_words> piece;
            piece.load(row + (4 * (lane % 4 * bits + first) ^ (bits == 8 ? lane / 4 * 16 : 0)));
#pragma unroll
            for (int i = 0; i < piece_words; i++)
                own.word[first + i] = piece.word[i];
        }
        return own;
    }

    /* The products of the step before are done. Refilling lags by one more, so as not to wait, and
     * the warps take turns at it. */
    SD_DEVICE void move_on(int step) {
        const int next = step - 2 + a.stages;
        if (threadIdx.x % SD_WARP == 0 && step > 0 && next + 1 < w.steps)
            barrier(false, (slot ? slot : a.stages) - 1).arrive();
        if (threadIdx.x == step % warps * SD_WARP && step > 1 && next < w.steps) {
            const int to = slot < 2 ? slot - 2 + a.stages : slot - 2;
            barrier(false, to).wait(parity ^ (slot < 2));
            barrier(true, to).expect(bytes);
            copy_weights(next, to);
            copy_tokens(next, to);
        }
        __syncwarp();
        if (++slot == a.stages)
            slot = 0, parity ^= 1;
    }
};

/* The scales of a thread's two rows, loaded four steps at a time and four steps early. */
struct scale_stream {
    const uint8_t *row[2];
    uint32_t coming[2][4], current[2];
    int blocks_left;

    SD_DEVICE scale_stream(const sd_wgmma_args &a, const sd_work &w) {
        const int first = 4 * w.first_step + static_cast<int>(threadIdx.x) % 4;
        /* Rows past the end repeat the last one, and their products are never stored. */
#pragma unroll
        for (int r = 0; r < 2; r++)
            row[r] = a.scales + w.matrix * a.batch_stride[SD_B_SCALES] +
                     (w.column + min(own_row(r), w.columns - 1)) * a.scale_row_stride + first;
        blocks_left = a.blocks - first;
        fetch();
    }

    SD_DEVICE void fetch() {
#pragma unroll
        for (int n = 0; n < 8; n++)
            coming[n % 2][n / 2] =
                n / 2 * 4 < blocks_left ? load_byte_ahead(row[n % 2] + n / 2 * 4) : SD_SCALE_ONE;
        row[0] += 16, row[1] += 16, blocks_left -= 16;
    }

    /* A fetch right after this would go to other registers, and wait to be moved. */
    SD_DEVICE void next_four() {
#pragma unroll
        for (int r = 0; r < 2; r++)
            current[r] = __byte_perm(__byte_perm(coming[r][0], coming[r][1], 0x40),
                                     __byte_perm(coming[r][2], coming[r][3], 0x40), 0x5410);
    }

    SD_DEVICE uint32_t at(int step, int r) const {
        return __byte_perm(current[r], 0, 0x4440 + step % 4);
    }
};

/* Half a step. The fragments must stay untouched until its products end. */
template <softdot_dtype Type, int Count>
SD_DEVICE void decode_half(uint32_t (&fragment)[Count][4], const mx_block<Type> (&row)[2],
                           int half) {
#pragma unroll
    for (int n = 0; n < 4 * Count; n++) {
        const int j = n / 4, e = n % 4;
        fragment[j][e] = row[e % 2].pair(8 * half + 2 * j + e / 2);
    }
}

template <softdot_dtype Type, int Columns>
SD_DEVICE void multiply(const sd_wgmma_args &a, const sd_work &w, float (&total)[Columns / 2]) {
    scale_stream scales(a, w);
    step_ring<Type, Columns> ring(a, w);

#pragma unroll 1
    for (int step = 0; step < w.steps;) {
        float sum[Columns / 2] = {};
        pin(sum);
#pragma unroll 1
        for (const int end = min(step + steps_per_flush, w.steps); step < end; step++) {
            if (step % 4 == 0)
                scales.next_four();
            const uint64_t columns = ring.take();
            mx_block<Type> row[] = {ring.read(0), ring.read(1)};
            row[0].set_scale(scales.at(step, 0));
            row[1].set_scale(scales.at(step, 1));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint32_t fragment[4][4];
                decode_half(fragment, row, half);
                begin_products();
#pragma unroll
                for (int j = 0; j < 4; j++)
                    start_product(sum, fragment[j], columns + (4 * half + j) * 2 * Columns);
                commit_products();
                wait_for_products<1>();
                if (half == 0)
                    ring.move_on(step);
                if (half == 0 && step % 4 == 0)
                    scales.fetch();
            }
        }
        wait_for_products<0>();
        pin(sum);
#pragma unroll
        for (int i = 0; i < Columns / 2; i++)
            total[i] += sum[i];
    }
}

/* The block's sums in shared memory, contiguous along whichever way C is. */
template <int Columns>
struct sum_tile {
    const sd_wgmma_args &a;
    int row_step, column_step;

    SD_DEVICE explicit sum_tile(const sd_wgmma_args &args)
        : a(args), row_step(a.along_tokens ? Columns + 4 : 1),
          column_step(a.along_tokens ? 1 : SD_WGMMA_ROWS + 4) {}

    SD_DEVICE float *at(int row, int column) const {
        return reinterpret_cast<float *>(dynamic_shared()) + row * row_step + column * column_step;
    }

    SD_DEVICE void put(const float (&total)[Columns / 2]) const {
        float *own = at(own_row(0), static_cast<int>(threadIdx.x) % 4 * 2);
#pragma unroll
        for (int i = 0; i < Columns / 2; i++)
            own[i / 2 % 2 * 8 * row_step + (i / 4 * 8 + i % 2) * column_step] = total[i];
    }

    SD_DEVICE float4 over_ranks(const float *own) const {
        if (a.schedule.splits.divisor == 1)
            return *reinterpret_cast<const float4 *>(own);
        float4 sum = load_from_peer(own, 0);
#pragma unroll 4
        for (int rank = 1; rank < static_cast<int>(a.schedule.splits.divisor); rank++) {
            const float4 part = load_from_peer(own, rank);
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        return sum;
    }

    template <softdot_dtype Type>
    SD_DEVICE void store(const sd_work &w) const {
        epilogue<4> out(
            a.epilogue, w,
            tensor_factors(a.tensor_scale, w.matrix * a.batch_stride[SD_A_TENSOR_SCALE]).rest);
        if (a.along_tokens)
            out.transpose();
        const int across = (a.along_tokens ? Columns : SD_WGMMA_ROWS) / 4;
        const int item = w.rank * SD_WGMMA_THREADS + static_cast<int>(threadIdx.x);
        const int first = item % across * 4;
        auto added = out.bias(0, first);
#pragma unroll 2
        for (int line = item / across; first < out.columns && line < out.rows;
             line += static_cast<int>(a.schedule.splits.divisor) * SD_WGMMA_THREADS / across) {
            const int row = a.along_tokens ? line : first, token = a.along_tokens ? first : line;
            float value[4] = {};
#pragma unroll 1
            for (int plane = a.panel.planes - 1; plane >= 0; plane--)
                add_plane(value, over_ranks(at(row, plane * a.panel.tile_tokens + token)));
            if (!out.bias_repeats())
                added = out.bias(line, first);
            out.store<Type>(line, first, value, added);
        }
    }
};
#endif

template <softdot_dtype Type, int Columns>
__global__ void __launch_bounds__(SD_WGMMA_THREADS, Columns <= 32 ? 2 : 1)
    dot_wgmma([[maybe_unused]] const __grid_constant__ sd_wgmma_args a) {
#if SD_HOPPER
    const sd_work w = sd_work_of(&a.schedule, blockIdx.x);
    epilogue<4>(a.epilogue, w).prefetch(static_cast<int>(threadIdx.x));
    float total[Columns / 2] = {};
    multiply<Type, Columns>(a, w, total);

    const sum_tile<Columns> tile(a);
    const bool split = a.schedule.splits.divisor > 1;
    __syncthreads();
    tile.put(total);
    if (split)
        sync_cluster();
    else
        __syncthreads();
    with_float_type(a.epilogue.out.c.type,
                    [&](auto type) { tile.template store<decltype(type)::value>(w); });
    if (split) {
        __syncwarp();
        leave_cluster();
    }
#else
    __trap();
#endif
}

} // namespace
} // namespace sd

const void *sd_wgmma_kernel(softdot_dtype weights, int columns) {
    return sd::pick_mx_type(weights, [=](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        return sd::address_of(columns == 32   ? sd::dot_wgmma<Type, 32>
                              : columns == 64 ? sd::dot_wgmma<Type, 64>
                                              : sd::dot_wgmma<Type, 128>);
    });
}
