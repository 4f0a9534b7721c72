/* Scaled dot with few tokens, at the speed at which the weights can be read. They come from where
 * they lie, in any storage, and are decoded in the registers of the warps that multiply them.
 *
 * A block has some rows of weights, `Columns` tokens and one split of K. A few warps copy steps of
 * 128 elements of K into a ring of stages. Each of the other warps takes 32 rows through one chain:
 * with c chains, that is every c-th step. A thread takes one whole block of four rows. That is not
 * the order in which tensor cores take K, but it reads the tokens to match. The chains, and on
 * Hopper the splits in a cluster, are added in a fixed order. */
#include "cuda/scaled_dot/block.cuh"
#include "cuda/scaled_dot/epilogue.cuh"
#include "cuda/scaled_dot/stream/ring.cuh"

namespace sd {
namespace {

/* A thread's block of four rows that are contiguous along K. */
template <softdot_dtype Type>
struct rows_along {
    mx_block<Type == SOFTDOT_FP8 ? SOFTDOT_E4M3 : Type> block[4];
    float rest[4]; /* of FP8's scales */

    static SD_DEVICE int row(int lane, int r) { return lane / 4 + 8 * r; }

    /* `from` and `scales` are those of the first of the rows. */
    SD_DEVICE rows_along(const sd_stream_args &a, int from, const uint8_t *scales, float power) {
#pragma unroll
        for (int r = 0; r < 4;
             r++, from += 8 * a.weight_lines.pitch, scales += 8 * a.scale_lines.pitch) {
            if constexpr (Type == SOFTDOT_E2M1_GGUF) {
                read_gguf(block[r], from);
            } else {
                read_words(block[r].word, from);
                if constexpr (Type == SOFTDOT_NVFP4)
                    block[r].set_scales(scales[0], scales[1], power);
                else if constexpr (Type == SOFTDOT_FP8)
                    rest[r] = block[r].set_float_scale(*reinterpret_cast<const float *>(scales),
                                                       power != 0);
                else
                    block[r].set_scale(*scales);
            }
        }
    }

    SD_DEVICE uint32_t pair(int r, int i) const {
        return block[r].pair(i);
    }

  private:
    template <int Words>
    static SD_DEVICE void read_words(uint32_t (&word)[Words], int from) {
        constexpr int together = Words == 6 ? 2 : 4;
#pragma unroll
        for (int first = 0; first < Words; first += together) {
            pack<SOFTDOT_F32, together> piece;
            piece.load(stream_memory() + (Words == 6 ? from + 4 * first : from ^ 4 * first));
#pragma unroll
            for (int i = 0; i < together; i++)
                word[first + i] = piece.word[i];
        }
    }

    static SD_DEVICE void read_gguf(mx_block<Type> &to, int from) {
        const uint32_t past = from & 3;
        pack<SOFTDOT_F32, 5> around;
        around.load_words(stream_memory() + (from & ~3));
#pragma unroll
        for (int i = 0; i < 4; i++)
            to.word[i] = __funnelshift_rc(around.word[i], around.word[i + 1], 8 * past + 8);
        to.set_scale(__byte_perm(around.word[0], 0, 0x4440 + past));
    }
};

/* The same for an operand stored [K, rows]. */
template <softdot_dtype Type>
struct rows_across : four_rows<Type, chunks_per_block> {
    static SD_DEVICE int row(int lane, int r) { return lane / 4 * 4 + r; }

    SD_DEVICE rows_across(const sd_stream_args &a, int from, const uint8_t *scales, float) {
        if (a.whole_words) {
#pragma unroll
            for (uint32_t &own : this->unit) {
                own = *reinterpret_cast<const uint32_t *>(stream_memory() + from);
                from += a.weight_lines.pitch;
            }
        } else {
#pragma unroll
            for (uint32_t &own : this->unit) {
                pack<SOFTDOT_F32, 2> around;
                around.load_words(stream_memory() + (from & ~3));
                own = __funnelshift_r(around.word[0], around.word[1], 8 * from);
                from += a.weight_lines.pitch;
            }
        }
        const int pitch = a.scale_lines.pitch;
        this->set_scales({scales[0], scales[pitch], scales[2 * pitch], scales[3 * pitch]});
    }
};

/* Tensor cores cut their sums toward zero, and that bias grows with K. After this many steps the
 * sums move to ordinary f32 additions, which round. */
constexpr int steps_per_flush = 16;

/* A warp's sums: two fragments of 16 rows for each 8 tokens. */
template <int Columns>
struct warp_sums {
    float sum[2][Columns / 8][4] = {}, total[2][Columns / 8][4] = {};

    /* Each of the thread's four rows has a factor. */
    SD_DEVICE void flush(const float (&factor)[4]) {
#pragma unroll
        for (int i = 0; i < Columns; i++) {
            float &recent = sum[i / 4 % 2][i / 8][i % 4];
            float &own = total[i / 4 % 2][i / 8][i % 4];
            own = fmaf(recent, factor[i / 2 % 4], own);
            recent = 0;
        }
    }

    template <class Rows>
    SD_DEVICE void add_step(const Rows &rows, int tokens, int pitch) {
#pragma unroll
        for (int c = 0; c < chunks_per_block; c++) {
            pack<SOFTDOT_BF16, SD_CHUNK> b[Columns / 8];
#pragma unroll
            for (int n = 0; n < Columns / 8; n++)
                b[n].load(stream_memory() + (tokens ^ 16 * c) + 8 * n * pitch);
#pragma unroll
            for (int turn = 0; turn < 4; turn++) {
                const int r = turn % 2 * 2, half = turn / 2 * 2, i = 4 * c + half;
                const uint32_t fragment[] = {rows.pair(r, i), rows.pair(r + 1, i),
                                             rows.pair(r, i + 1), rows.pair(r + 1, i + 1)};
#pragma unroll
                for (int n = 0; n < Columns / 8; n++)
                    mma_bf16(sum[r / 2][n], fragment, b[n].word[half], b[n].word[half + 1]);
            }
        }
    }
};

SD_DEVICE epilogue<4>::neighbours &kept_bias(const sd_stream_args &a, int four) {
    return reinterpret_cast<epilogue<4>::neighbours *>(stream_memory() + a.bias_at)[four];
}

/* The block's sums in shared memory, as [chains][columns][rows]. In a cluster each block finishes
 * a share of the rows, and after the sums comes its inbox, [ranks][columns][share]. */
struct block_sums {
    const sd_stream_args &a;
    const stream_work &w;
    int columns, pitch = a.schedule.tile_columns + 4;
    int ranks = static_cast<int>(a.schedule.splits.divisor),
        share = static_cast<int>(a.share.divisor);
    int fours = (w.columns + 3) / 4, own_fours = max(min(fours - w.rank * share, share), 0);

    SD_DEVICE float *at(int chain, int column, int row) const {
        return reinterpret_cast<float *>(stream_memory()) + (chain * columns + column) * pitch +
               row;
    }

    /* Every thread calls this once it is through with the stages, which the sums then replace. */
    SD_DEVICE void open() const {
        if (ranks > 1 && threadIdx.x == 0)
            mail().expect(2 * ranks * w.panel_columns * own_fours);
        __syncthreads();
        if (ranks > 1)
            mailbox::open_all();
    }

    SD_DEVICE void store(float factor) const {
        const epilogue<4> out(a.epilogue, w, factor);
        __syncthreads();
        if (ranks > 1)
            exchange();
#pragma unroll 1
        for (unsigned item = threadIdx.x; item < w.rows * a.share.divisor; item += blockDim.x) {
            unsigned token = item;
            const int four = sd_take_digit(&token, &a.share), row = 4 * (w.rank * share + four);
            if (four >= own_fours)
                continue;
            const auto added =
                a.bias_at ? kept_bias(a, row / 4) : out.bias(static_cast<int>(token), row);
            float value[4] = {};
#pragma unroll 1
            for (int column = w.panel_columns - w.rows + static_cast<int>(token); column >= 0;
                 column -= a.panel.tile_tokens)
                add_plane(value, ranks > 1 ? add_up(inbox(0, column, four), columns * share, ranks)
                                           : over_chains(column, four));
            with_float_type(out.out.c.type, [&](auto type) {
                out.store<decltype(type)::value>(static_cast<int>(token), row, value, added);
            });
        }
    }

  private:
    static SD_DEVICE mailbox &mail() {
        __shared__ mailbox box;
        return box;
    }

    SD_DEVICE float4 *inbox(int rank, int column, int four) const {
        return reinterpret_cast<float4 *>(at(a.chains, 0, 0)) + (rank * columns + column) * share +
               four;
    }

    static SD_DEVICE float4 add_up(const float4 *parts, int step, int count) {
        float4 sum = *parts;
#pragma unroll 1
        for (int i = 1; i < count; i++) {
            const float4 own = parts[i * step];
            sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
        }
        return sum;
    }

    SD_DEVICE float4 over_chains(int column, int four) const {
        return add_up(reinterpret_cast<const float4 *>(at(0, column, 4 * four)),
                      columns * pitch / 4, a.chains);
    }

    SD_DEVICE void exchange() const {
        mailbox::wait_for_peers();
#pragma unroll 1
        for (unsigned item = threadIdx.x; item < w.panel_columns * ranks * a.share.divisor;
             item += blockDim.x) {
            unsigned column = item;
            const int four = sd_take_digit(&column, &a.share),
                      owner = sd_take_digit(&column, &a.schedule.splits);
            if (owner * share + four < fours)
                mail().send(inbox(w.rank, static_cast<int>(column), four), owner,
                            over_chains(static_cast<int>(column), owner * share + four));
        }
        __syncwarp();
        mail().wait_for_all();
    }
};

template <softdot_dtype Type, bool Across, int Columns>
__global__ void __launch_bounds__(SD_STREAM_WARPS *SD_WARP, 1)
    dot_stream(const __grid_constant__ sd_stream_args a) {
    using rows = std::conditional_t<Across, rows_across<Type>, rows_along<Type>>;
    constexpr int scales_per_block = chunks_per_block / chunks_per_scale<Type>;
    const stream_work w(a);
    const sd_matrix m = matrix_in_batch(a.weights, a.batch_stride + SD_B, w.matrix);
    stream_ring<Type, Across, Columns> ring(a, w, m);
    /* Its first use waits for memory, and so must not come before the first copies. */
    const float tensor_scale = Type == SOFTDOT_NVFP4 && m.tensor_scale ? __ldg(m.tensor_scale) : 1;
    const auto of_weights = [&] {
        return tensor_factors(Type == SOFTDOT_NVFP4 ? opaque(tensor_scale) : 1);
    };

    unsigned chain = __shfl_sync(all_lanes, threadIdx.x / SD_WARP, 0);
    const bool multiplies = static_cast<int>(chain) * SD_WARP < a.multipliers;
    const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
    const int row = sd_take_digit(&chain, &a.row_warps) * SD_WARP + rows::row(lane, 0);
    warp_sums<Columns> own;
    if (multiplies) {
        const int block = 4 * static_cast<int>(chain) + lane % 4;
        const uint8_t *scales = ring.open(m) + row * a.scale_lines.pitch;
        const float power = of_weights().power;
        const int first_scale = Type == SOFTDOT_FP8 ? block & ~3 : block * scales_per_block;
        if (const int four = static_cast<int>(threadIdx.x); a.bias_at && 4 * four < w.columns)
            kept_bias(a, four) = epilogue<4>(a.epilogue, w).bias(0, 4 * four);
        else if (!a.bias_at)
            epilogue<4>(a.epilogue, w).prefetch(static_cast<int>(threadIdx.x));
        const auto multiply = [&](int step, int weights, int tokens) {
            /* Blocks past the end of K must stay zeros under an infinite tensor scale. */
            const rows blocks(a, weights,
                              scales + ((first_scale + 4 * scales_per_block * step) & a.scale_mask),
                              4 * step + block < w.blocks ? power : 0);
            own.add_step(blocks, tokens, a.token_lines.pitch);
            if constexpr (Type == SOFTDOT_FP8)
                own.flush(blocks.rest);
        };
        ring.template drain<steps_per_flush>(row, lane / 4, block, multiply, [&] {
            if constexpr (Type != SOFTDOT_FP8)
                own.flush({1, 1, 1, 1});
        });
    } else {
        ring.fill();
    }

    const block_sums sums = {a, w, Columns};
    sums.open();
    float *to = sums.at(static_cast<int>(chain), lane % 4 * 2, row);
#pragma unroll
    for (int i = 0; i < Columns && multiplies; i++) {
        const int fragment = i / 4 % 2, n = i / 8, e = i % 4;
        to[(8 * n + e % 2) * sums.pitch + rows::row(0, 2 * fragment + e / 2)] =
            own.total[fragment][n][e];
    }
    sums.store(of_weights().rest *
               tensor_factors(a.tensor_scale, w.matrix * a.batch_stride[SD_A_TENSOR_SCALE]).rest);
}

template <softdot_dtype Type, bool Across>
const void *stream_kernel(int columns) {
    return address_of(columns == 8    ? dot_stream<Type, Across, 8>
                      : columns == 16 ? dot_stream<Type, Across, 16>
                                      : dot_stream<Type, Across, 32>);
}

} // namespace
} // namespace sd

const void *sd_stream_kernel(softdot_dtype weights, bool across, int columns) {
    if (across)
        return sd::pick_mx_type(weights, [=](auto type) {
            return sd::stream_kernel<decltype(type)::value, true>(columns);
        });
    if (weights == SOFTDOT_FP8)
        return sd::stream_kernel<SOFTDOT_FP8, false>(columns);
    return sd::pick_quantized_type(weights, [=](auto type) {
        return sd::stream_kernel<decltype(type)::value, false>(columns);
    });
}
