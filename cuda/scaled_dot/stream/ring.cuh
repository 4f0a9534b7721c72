/* The streaming kernel's operands on their way through shared memory. Each is a set of lines, runs
 * of contiguous bytes that may start anywhere, and moves in the aligned 16-byte pieces around them.
 */
#ifndef SOFTDOT_CUDA_SCALED_DOT_STREAM_RING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_STREAM_RING_CUH

#include "cuda/barrier.cuh"
#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {

/* A block's work. The rows of its tile of C are tokens, and the columns are rows of weights. */
struct stream_work : sd_work {
    int blocks;        /* of 32, from first_step on */
    int panel_columns; /* the tile's tokens, with all of their planes */

    SD_DEVICE explicit stream_work(const sd_stream_args &a)
        : sd_work(sd_dense_work_of(&a.schedule, blockIdx.x)),
          blocks(min(a.blocks - 4 * first_step, 4 * steps)),
          panel_columns((a.panel.planes - 1) * a.panel.tile_tokens + rows) {}
};

template <int Bytes>
SD_DEVICE int past_boundary(const void *pointer) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(pointer)) & (Bytes - 1);
}

/* Starts on a multiple of 128. */
SD_DEVICE char *stream_memory() {
    extern __shared__ __align__(128) char stream_shared_memory[];
    return stream_shared_memory;
}

/* A thread copies one piece of every few lines. The pitch in shared memory equals the stride modulo
 * 32, so a line's address there is linear in its number although its pieces stay aligned. A cache
 * line or a sector that is torn apart on its way costs L2 a request for each part.
 *
 * Aligned promises that every line starts on a piece, and so may lie anywhere. With a Skew, each
 * Skew lines are 32 bytes further on, in banks of their own. */
template <bool Aligned, int Skew = 0>
struct line_copier {
    const sd_lines &shape;
    const char *from;
    int64_t source_step;
    uint32_t to, target_step, flip[2];
    int first_line, piece;
    int count, most; /* lines of this thread, and of any */

    /* Piece i of each of `lines` lines goes to place(i), in pieces from the start of shared memory.
     * The steps depend on the thread, or each copy would wait for them to be loaded again. */
    template <class Place>
    SD_DEVICE line_copier(const sd_lines &own, const char *start, int lines, unsigned thread,
                          Place place)
        : shape(own) {
        const int together = static_cast<int>(shape.together.divisor);
        piece = sd_take_digit(&thread, &shape.pieces);
        first_line = static_cast<int>(thread);
        most = static_cast<int>(sd_divide(&shape.together, lines + together - 1));
        count = first_line < together ? most - (first_line + (most - 1) * together >= lines) : 0;
        from = start + first_line * shape.stride + 16 * piece;
        to = shared_address(stream_memory()) + first_line * shape.pitch + 16 * place(piece);
        source_step = count ? together * shape.stride : 0;
        target_step = count ? together * shape.pitch : 0;
        flip[0] = Aligned ? (first_line & 1) * shape.flip : 0;
        flip[1] = Aligned ? ((first_line + together) & 1) * shape.flip : 0;
    }

    /* The lines land `at` further on, and then as far past a boundary as the first of them lies. Of
     * each, `bytes` may be read; those from `present` on become zeros, as do the other bytes. */
    SD_DEVICE void copy(int at, int64_t offset, int bytes, int present, uint64_t policy) const {
        const int together = static_cast<int>(shape.together.divisor);
        const char *source = from + offset;
        uint32_t target = to + at;
        if constexpr (!Aligned)
            target += past_boundary<32>(source - first_line * static_cast<int>(shape.stride & 31) -
                                        16 * piece);
        const auto each = [&](int i, bool odd, auto... size) {
            const uint32_t skew =
                Skew ? static_cast<unsigned>(first_line + i * together) / (Skew + !Skew) * 32 : 0;
            const auto address = reinterpret_cast<uintptr_t>(source);
            /* The target's mask is needed even if Aligned: ptxas 13.0 makes an illegal instruction
             * of a copy with a policy whose target is a sum. */
            if (i < count)
                copy_16_async(
                    ((target + skew) & ~15U) ^ (odd ? flip[1] : flip[0]),
                    reinterpret_cast<const void *>(Aligned ? address : address & ~uintptr_t{15}),
                    policy, size...);
            source += source_step, target += target_step;
        };
        if (bytes >= 16 * static_cast<int>(shape.pieces.divisor) && present == INT32_MAX) {
#pragma unroll 1
            for (int i = 0; i < most; i += 8)
#pragma unroll
                for (int j = 0; j < 8; j++)
                    each(i + j, j % 2);
            return;
        }
#pragma unroll 1
        for (int i = 0; i < most; i += 2)
#pragma unroll
            for (int j = 0; j < 2; j++)
                each(i + j, j,
                     first_line + (i + j) * together < present
                         ? min(max(bytes - 16 * piece + past_boundary<16>(source), 0), 16)
                         : 0);
    }
};

/* A block keeps its scales as [rows][columns] bytes. Unless they lie in lines, the warps that
 * multiply gather all of them first. With Floats, each step's four bytes are one f32. */
template <int PerBlock, bool Floats>
SD_DEVICE void gather_scales(const sd_stream_args &a, const stream_work &w, const sd_matrix &m) {
    char *to = stream_memory() + a.scales_at;
    const int first = 4 * PerBlock * w.first_step, count = PerBlock * w.blocks;
    /* Neighbouring lanes take neighbouring rows, as swizzled and transposed scales have them. */
    unsigned warp = threadIdx.x / SD_WARP;
    const int row =
        sd_take_digit(&warp, &a.row_warps) * SD_WARP + static_cast<int>(threadIdx.x) % SD_WARP;
    const uint8_t *from = m.scales + sd_scale_row_offset(&m, w.column + row);
    char *own = to + row * a.scale_lines.pitch;
    const int end = row < w.columns ? 4 * PerBlock * w.steps : 0, apart = 4 * a.chains;
    int column = 4 * static_cast<int>(warp);
    /* The block waits for these copies, so their loop is as short as can be. */
    if (!Floats && a.scale_access == SD_SCALES_IN_FOURS) {
        const uint8_t *four = from + sd_scale_column_offset(&m, first + column);
        const int64_t next = sd_scale_column_offset(&m, apart);
#pragma unroll 1
        for (; column + 4 <= min(count, end); column += apart, four += next)
            copy_4_async(own + column, four);
    }
#pragma unroll 1
    for (; column < end; column += apart) {
        const uint8_t *four = from + sd_scale_column_offset(&m, first + column);
        if constexpr (Floats) {
            if (a.scale_access == SD_SCALES_IN_FOURS)
                copy_4_async(own + column, four);
            else
                *reinterpret_cast<float *>(own + column) = sd_fp8_scale_at(&m, four);
            continue;
        }
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            word |= column + i < count
                        ? static_cast<uint32_t>(__ldg(four + i * m.scale_stride)) << 8 * i
                        : 0;
        *reinterpret_cast<uint32_t *>(own + column) = word;
    }
    wait_for_copies();
}

/* A stage holds a step for each chain: first the weights, then the tokens. Some warps fill the
 * stages in turn, and the others use them. */
template <softdot_dtype Type, bool Across, int Columns>
struct stream_ring {
    static constexpr int block_bytes =
        Type == SOFTDOT_E2M1_GGUF ? gguf_block_bytes : 4 * bits_of<Type>;
    static constexpr bool aligned = !Across && block_bytes % 16 == 0;
    static constexpr int scales_per_step = SD_STEP_DEPTH / SD_CHUNK / chunks_per_scale<Type>;

    const sd_stream_args &a;
    const stream_work &w;
    const char *weights, *scales;
    bool copies_scales = Type != SOFTDOT_E2M1_GGUF && a.scale_access == SD_SCALES_IN_LINES;
    int slot = 0, parity = 0;

    SD_DEVICE stream_ring(const sd_stream_args &args, const stream_work &work, const sd_matrix &m)
        : a(args), w(work), weights(m.data + w.column * m.row_stride +
                                    4 * w.first_step * block_bytes * m.unit_stride),
          scales(reinterpret_cast<const char *>(m.scales) + w.column * m.scale_row_stride +
                 scales_per_step * w.first_step) {}

    /* The warps that multiply call this, and then drain. Returns where the scales begin. */
    SD_DEVICE const uint8_t *open(const sd_matrix &m) const {
#pragma unroll 1
        for (int i = static_cast<int>(threadIdx.x); i % SD_WARP == 0 && i < a.stages * SD_WARP;
             i += a.multipliers) {
            full(i / SD_WARP).init(static_cast<int>(blockDim.x) - a.multipliers);
            used(i / SD_WARP).init(a.multipliers);
        }
        __syncwarp();
        if (Type == SOFTDOT_E2M1_GGUF || copies_scales) {
            wait_at(1, static_cast<int>(blockDim.x));
        } else {
            /* The warps that copy need not wait for the scales. */
            arrive_at(1, static_cast<int>(blockDim.x));
            gather_scales<scales_per_step / 4, Type == SOFTDOT_FP8>(a, w, m);
            __syncwarp();
            wait_at(2, a.multipliers);
        }
        return reinterpret_cast<const uint8_t *>(stream_memory()) + a.scales_at +
               (copies_scales ? past_boundary<32>(scales) : 0);
    }

    /* The first weights are on their way while a kernel before this one writes the tokens. */
    SD_DEVICE void fill() {
        const unsigned thread = threadIdx.x - a.multipliers;
        const line_copier<aligned, Across ? block_bytes : 0> of_weights(
            a.weight_lines, weights, Across ? 4 * a.chains * block_bytes : w.columns, thread,
            [](int piece) { return piece; });
        const auto copy_weights = [&](int step) {
            const int blocks = w.blocks - 4 * step;
            of_weights.copy(stage(), offset_of(step),
                            Across ? static_cast<int>(a.schedule.columns - w.column)
                                   : blocks * block_bytes,
                            Across && blocks < 4 * a.chains ? blocks * block_bytes : INT32_MAX,
                            cache_policy(a.read_once));
        };
        copy_weights(0);
        const line_copier<true> of_tokens(
            a.token_lines,
            a.panel.data + w.matrix * a.panel.batch_stride +
                w.row_tile * Columns * a.token_lines.stride + 2 * SD_STEP_DEPTH * w.first_step,
            w.panel_columns, thread, [](int piece) { return piece ^ (piece >> 3 & 1); });
        const line_copier<false> of_scales(a.scale_lines, scales, w.columns, thread,
                                           [](int piece) { return piece; });
        /* The pieces of a misaligned row end up to 15 scales early. */
        const int slack =
            past_boundary<16>(scales) | static_cast<int>(a.scale_lines.stride & 15) ? 15 : 0;
#pragma unroll 1
        for (int step = 0, column = 0; step < w.steps; step += a.chains, move_on()) {
            if (step >= a.stages * a.chains)
                used(slot).wait(parity ^ 1);
            if (step > 0)
                copy_weights(step);
#pragma unroll 1
            for (;
                 copies_scales && column < min(step + a.chains, w.steps) * scales_per_step + slack;
                 column += SD_STREAM_SCALES)
                of_scales.copy(a.scales_at + (column & a.scale_mask), column,
                               scales_per_step / 4 * w.blocks - column, INT32_MAX,
                               cache_policy(false));
            if (step == 0) {
                wait_at(1, static_cast<int>(blockDim.x));
                wait_for_previous_kernel();
            }
            of_tokens.copy(stage() + a.tokens_at, 2 * SD_STEP_DEPTH * step,
                           2 * SOFTDOT_MX_BLOCK * (w.blocks - 4 * step), INT32_MAX,
                           cache_policy(false));
            full(slot).arrive_after_copies();
        }
        wait_for_copies();
    }

    /* Calls use(step, weights, tokens) for each stage, with where a row's block and a column's lie
     * in shared memory. Where lines are aligned, piece i of either is at that offset ^ 16 * i.
     * Calls pause() after each Run stages, and after the last. */
    template <int Run, class Use, class Pause>
    SD_DEVICE void drain(int row, int column, int block, Use use, Pause pause) {
        const int own = Across ? row + block * (block_bytes * a.weight_lines.pitch + 32)
                               : row * a.weight_lines.pitch +
                                     (block * block_bytes ^ row % 2 * a.weight_lines.flip);
        const int tokens = a.tokens_at + column * a.token_lines.pitch +
                           (block * 64 ^ (block & 2) * 8 ^ column % 2 * a.token_lines.flip);
#pragma unroll 1
        for (int step = 0; step + block / 4 < w.steps; pause()) {
            const int end = min(w.steps - block / 4, step + Run * a.chains);
#pragma unroll 1
            for (; step < end; step += a.chains, move_on()) {
                full(slot).wait(parity);
                use(step,
                    own + stage() + (aligned ? 0 : past_boundary<32>(weights + offset_of(step))),
                    tokens + stage());
                used(slot).arrive();
            }
        }
    }

  private:
    static SD_DEVICE phase_barrier &full(unsigned of_slot) {
        __shared__ phase_barrier all[SD_STREAM_STAGES];
        return all[of_slot];
    }

    static SD_DEVICE phase_barrier &used(unsigned of_slot) {
        __shared__ phase_barrier all[SD_STREAM_STAGES];
        return all[of_slot];
    }

    SD_DEVICE int stage() const {
        return slot * a.stage_bytes;
    }

    SD_DEVICE int64_t offset_of(int step) const {
        return 4 * step * block_bytes * (Across ? a.weight_lines.stride : 1);
    }

    SD_DEVICE void move_on() {
        if (++slot == a.stages)
            slot = 0, parity ^= 1;
    }
};

} // namespace sd

#endif
