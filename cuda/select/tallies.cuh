/* How the warps of a cluster tell each other what a pass has found. Each sends its tally to the
 * shared memory of every block. Rounds take turns at two tables, so one round's stays readable
 * until the warp sends again. */
#ifndef SOFTDOT_CUDA_SELECT_TALLIES_CUH
#define SOFTDOT_CUDA_SELECT_TALLIES_CUH

#include "cuda/block_reduce.cuh"
#include "cuda/pack.cuh"

namespace sd {

struct alignas(16) tally {
    word weight;
    uint32_t highest, lowest; /* keys */
};

struct tallies {
    tally *tables;
    int rank, blocks;
    int warps = static_cast<int>(blockDim.x) / SD_WARP, count = blocks * warps;
    int round = -1;

    static SD_DEVICE int lane() { return static_cast<int>(threadIdx.x) % SD_WARP; }
    SD_DEVICE int own_index() const {
        return rank * warps + static_cast<int>(threadIdx.x) / SD_WARP;
    }
    SD_DEVICE tally *table() const { return tables + (round & 1) * count; }

    /* A block may be sent to only once it has started. */
    SD_DEVICE void announce() const {
        if (blocks == 1)
            return;
#pragma unroll 1
        for (int i = threadIdx.x == 0 ? 0 : 2; i < 2; i++)
            mail(i).expect(2 * count);
        mailbox::open_all();
    }

    SD_DEVICE void wait_for_announcements() const {
        if (blocks > 1)
            mailbox::wait_for_peers();
    }

    /* `own` is the whole warp's. */
    SD_DEVICE void share(tally own) {
        round++;
        if (blocks == 1) {
            if (lane() == 0)
                table()[own_index()] = own;
            __syncthreads();
            return;
        }
        if (lane() < blocks)
            mail(round).send(reinterpret_cast<float4 *>(table() + own_index()), lane(),
                             bit_cast<float4>(own));
        receive();
    }

    /* A round in which only the first warps take part. A lane gets the sum of its `own` over the
     * blocks. The others must count the round, and then wait at a barrier. */
    SD_DEVICE word summed_over_blocks(word own) {
        static_assert(SD_SAMPLER_THREADS / SD_WARP * sizeof(tally) == SD_WARP * sizeof(word));
        round++;
        if (blocks == 1)
            return own;
        auto *words = reinterpret_cast<word *>(table()) + lane();
#pragma unroll 1
        for (int block = 0; block < blocks; block++)
            mail(round).send(reinterpret_cast<float2 *>(words + SD_WARP * rank), block,
                             bit_cast<float2>(own));
        receive();
        word sum = 0;
#pragma unroll 4
        for (int block = 0; block < blocks; block++)
            sum += words[SD_WARP * block];
        return sum;
    }

    /* Of the first `end` warps. */
    SD_DEVICE tally combined(int end) const {
        tally all = {0, 0, UINT32_MAX};
#pragma unroll 1
        for (int i = lane(); i < end; i += SD_WARP) {
            const tally own = table()[i];
            all = {all.weight + own.weight, max(all.highest, own.highest),
                   min(all.lowest, own.lowest)};
        }
        return {sum_in_warp(all.weight), __reduce_max_sync(all_lanes, all.highest),
                __reduce_min_sync(all_lanes, all.lowest)};
    }

  private:
    static SD_DEVICE mailbox &mail(int of_round) {
        __shared__ mailbox boxes[2];
        return boxes[of_round & 1];
    }

    SD_DEVICE void receive() const {
        __syncwarp();
        mail(round).wait_for_all(round >> 1 & 1);
#pragma unroll 1
        for (int once = threadIdx.x != 0; !once; once++)
            mail(round).expect_again(2 * count);
    }
};

} // namespace sd

#endif
