/* The k largest values of a row, and their softmax. */
#include "cpu/select/blocks_simd.h"

/* The best so far, the largest first. */
typedef struct ranking {
    int64_t k, count;
    uint64_t rank[SOFTDOT_MAX_TOP_K];
} ranking;

SD_INLINE void offer(ranking *r, uint64_t rank) {
    if (r->count == r->k && rank < r->rank[r->k - 1])
        return;
    int64_t i = r->count < r->k ? r->count++ : r->k - 1;
    for (; i > 0 && r->rank[i - 1] < rank; i--)
        r->rank[i] = r->rank[i - 1];
    r->rank[i] = rank;
}

/* A value that at least k of the row reach. Each lane's maximum is one such for k up to VL; for
 * longer rows the blocks' maxima are closer. */
static float bound_of(blocks *b, ranking *r) {
    if (b->count >= r->k) {
        for (int64_t block = b->count; block-- > 0;) /* rows often rise */
            offer(r, sd_rank_of(b->maxima[block], block));
        r->count = 0;
        return sd_value_in(r->rank[r->k - 1]);
    }
    if (r->k > VL)
        return -INFINITY;
    vf most = vf_set(-INFINITY);
    for (int64_t block = 0; block < b->count; block++) {
        const float *values = block_at(b, block);
        EACH (j, BLOCK / VL)
            most = vf_max(most, vf_load(values + j * VL));
    }
    return -vf_largest(vf_sub(vf_set(0), most));
}

_Static_assert(SOFTDOT_MAX_TOP_K >= BLOCK, "a ranking must hold a whole block");

/* For a row of one block. A class's place is the number that come before it, and counting those has
 * no branch to mispredict. */
static void rank_by_counting(const float *values, int64_t length, float low, ranking *r) {
    const uint64_t classes = ~UINT64_C(0) >> (BLOCK - length);
    for (uint64_t bits = members_from(values, low) & classes; bits; bits &= bits - 1) {
        const int64_t i = __builtin_ctzll(bits);
        uint64_t not_larger = 0;
        EACH (j, BLOCK / VL)
            not_larger |= (uint64_t)vf_at_least(vf_set(values[i]), vf_load(values + j * VL))
                          << j * VL;
        const uint64_t earlier = members_from(values, values[i]) & ((UINT64_C(1) << i) - 1);
        r->rank[__builtin_popcountll(~not_larger | earlier)] = sd_rank_of(values[i], i);
        r->count += r->count < r->k;
    }
}

static void rank_classes(blocks *b, ranking *r) {
    const int64_t length = b->row->line.p->length;
    float low = bound_of(b, r);
    if (b->count == 1) {
        rank_by_counting(block_at(b, 0), length, low, r);
        return;
    }
    EACH_BLOCK (block, b, low) {
        const float *values = block_at(b, block);
        for (uint64_t bits = members_from(values, low); bits; bits &= bits - 1) {
            const int64_t i = __builtin_ctzll(bits);
            if (block * BLOCK + i < length)
                offer(r, sd_rank_of(values[i], block * BLOCK + i));
        }
        /* A later class must be larger than the last, and not only equal. */
        if (r->count == r->k)
            low = fmaxf(low, sd_value_of((uint32_t)(r->rank[r->k - 1] >> 32) + 1));
    }
}

static double sum_of_row(blocks *b, float max) {
    const float gain = (float)SD_LOG2E;
    const exp_constants c = {vf_set(1), vf_set(gain), vf_set(-127 / gain)};
    vsum sum = vsum_zero();
    for (int64_t block = 0; block < b->count; block++) {
        const float *values = block_at(b, block);
        for (int64_t i = 0; i < BLOCK; i += WAYS * VL) {
            vf e[WAYS];
            EACH (j, WAYS)
                e[j] = vf_sub(vf_load(values + i + j * VL), vf_set(max));
            exp_of(&c, WAYS, e);
            sum = vsum_add(sum, add_tree(WAYS, e));
        }
    }
    return vf_sum(sum.total);
}

static void top_k(const sd_select_row *row, void *scratch) {
    blocks b;
    ranking r;
    open_blocks(&b, row, scratch);
    r.k = row->select->settings.top_k, r.count = 0;
    const float max = scan_blocks(&b);
    if (isnan(max))
        for (int64_t i = 0; i < row->line.p->length; i++)
            offer(&r, sd_rank_of(sd_select_value(row, i), i));
    else
        rank_classes(&b, &r);
    double sum = row->select->renormalize || !isfinite(max) ? 0 : sum_of_row(&b, max);
    for (int64_t i = 0; i < r.count && row->select->renormalize; i++)
        sum += sd_top_weight(sd_value_in(r.rank[i]), max);
    for (int64_t i = 0; i < r.count; i++)
        sd_put_top(row, i, r.rank[i], max, sum);
}

void SD_AT_LEVEL(sd_install_top_k)(sd_cpu_kernels *kernels) {
    kernels->top_k = top_k;
}
