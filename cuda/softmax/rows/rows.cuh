/* The row kernel: softmax over contiguous lines, which wait in registers between their sum and
 * their output. A row belongs to part of a warp, to a block, to a cluster, or to as many blocks as
 * it takes. It is cut into packs that make aligned 16-byte stores:
 *
 *     | head | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... || lane 0 | ...  | tail |
 *            '-------------- segment 0 ---------------------''- segment 1 ...
 *
 * Ragged adds what most calls do not need, and what would slow the shortest of them: the head and
 * tail, one element to a thread of segment 0. Without options it also adds inputs that do not share
 * the output's alignment, uneven spacing, and the split. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ROWS_ROWS_CUH
#define SOFTDOT_CUDA_SOFTMAX_ROWS_ROWS_CUH

#include "cuda/softmax/finish.cuh"

namespace sd {

/* A thread's place in a row, with packs of Width elements. */
template <int Width>
struct row_place {
    /* Pack i is number first + i * lanes from element `origin`, and exists if that is in [0, end).
     */
    int64_t origin;
    int first, end, lanes;
    /* The edges grow outwards, from just before `origin` and from `tail` elements after it. */
    int64_t tail;
    int lane;
    bool has_edge[2];

    SD_DEVICE bool exists(int i) const {
        return static_cast<unsigned>(first + i * lanes) < static_cast<unsigned>(end);
    }

    SD_DEVICE int64_t edge_offset(int e) const { return e == 0 ? -1 - lane : tail + lane; }

    template <class Team>
    SD_DEVICE row_place(const sd_plain_rows_args &a, const Team &team)
        : first(team.lane), lanes(a.teams.lanes), lane(team.lane) {
        const int begin = team.segment * a.plan.span;
        origin = begin * Width;
        end =
            team.line < a.p.lines.count ? max(min(a.plan.span, a.p.length / Width - begin), 0) : 0;
    }

    /* `length` is the row's, in as narrow a type as holds it. */
    template <class Team, class Index>
    SD_DEVICE row_place(const sd_softmax_args &a, const Team &team, bool live, const char *out,
                        Index length, int skew_mask)
        : first(team.lane), lanes(a.teams.lanes), lane(team.lane) {
        const bool leading = team.segment == 0;
        const auto span = static_cast<Index>(a.plan.span);
        const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(out));
        const Index head = min(static_cast<Index>(-address % 16 / (16 / Width)), length);
        const Index whole = static_cast<std::make_unsigned_t<Index>>(length - head) / Width;
        /* Leaving the first lanes idle puts every warp's accesses on cache-line boundaries. */
        const int skew = static_cast<int>((address + 15) / 16) & skew_mask;
        const Index begin = leading ? 0 : team.segment * span - skew;
        first -= leading ? skew : 0;
        end = live ? static_cast<int>(max(min(whole - begin, span + first - lane), Index{0})) : 0;
        origin = head + begin * Width;
        tail = whole * Width;
        has_edge[0] = live && leading && lane < head;
        has_edge[1] = live && leading && head + whole * Width + lane < length;
    }
};

/* A thread's share of a row without options. Values stay as they were loaded and exp is computed
 * twice: there is arithmetic to spare, and 16-bit rows then take half the registers. */
template <class Op, int Registers, bool Ragged>
struct packed_share : row_place<16 / bytes_of<Op::out>> {
    static constexpr int width = 16 / bytes_of<Op::out>;
    using place = row_place<width>;
    using input = pack<Op::in, width>;
    using single = pack<Op::in, 1>;
    using place::edge_offset, place::exists, place::first, place::has_edge, place::lanes;
    static constexpr int packs = Registers / input::words;
    static constexpr int inputs = Op::views - 1, edges = Ragged ? 2 : 0,
                         count = packs * width + edges;
    static constexpr bool backward = Op::backward;

    input body[inputs][packs];
    single edge[inputs][2];
    char *at[SD_SOFTMAX_VIEWS]; /* of `origin` */
    uint32_t zero;

    SD_DEVICE packed_share(const place &own, char *const *row, uint32_t unknown_zero)
        : place(own), zero(unknown_zero) {
#pragma unroll
        for (int v = 0; v < Op::views; v++)
            at[v] = row[v] + own.origin * Op::bytes(v);
        load();
    }

    SD_DEVICE float element(int v, int n) const {
        return n < packs * width ? body[v][n / width % packs][n % width] : edge[v][n % 2][0];
    }

    SD_DEVICE float x(int n) const {
        return element(0, n);
    }
    SD_DEVICE float dy(int n) const {
        return element(inputs - 1, n);
    }

    SD_DEVICE float max() const {
        input larger = body[0][0];
#pragma unroll
        for (int i = 1; i < packs; i++)
            larger.keep_larger(body[0][i]);
        float max = larger[0];
#pragma unroll
        for (int j = 1; j < width; j++)
            max = fmaxf(max, larger[j]);
        return Ragged ? fmaxf(max, fmaxf(edge[0][0][0], edge[0][1][0])) : max;
    }

    template <class Result>
    SD_DEVICE void store(Result result) {
#pragma unroll
        for (int i = 0; i < packs; i++) {
            if (!exists(i))
                continue;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                body[v][i].template forget<inputs * Registers >= 32>(zero);
            float value[width];
#pragma unroll
            for (int j = 0; j < width; j++)
                value[j] = result(body[0][i][j], body[inputs - 1][i][j]);
            pack<Op::out, width>::of(value).store(at[SD_OUT] + (first + i * lanes) * 16);
        }
#pragma unroll
        for (int e = 0; e < edges; e++)
            if (has_edge[e])
                pack<Op::out, 1>::of({result(edge[0][e][0], edge[inputs - 1][e][0])})
                    .store(at[SD_OUT] + edge_offset(e) * bytes_of<Op::out>);
    }

  private:
    /* Calls `visit` with an input's number, a pack's, and its address. One block of code serves all
     * inputs, so that nothing waits between their loads. */
    template <class Visit>
    SD_DEVICE void each_pack(Visit visit) {
#pragma unroll
        for (int n = 0; n < inputs * packs; n++) {
            const int v = n % inputs, i = n / inputs;
            visit(v, i, at[SD_IN + v] + (first + i * lanes) * input::bytes);
        }
    }

    SD_DEVICE void load_in_pieces() {
        using pieces = pack_in_pieces<input>;
        pieces loose[inputs][packs];
        each_pack([&](int v, int i, const char *from) {
            loose[v][i].fill(input::filled(!backward));
            if (exists(i))
                loose[v][i].load(from, pieces::offset_of(at[SD_IN + v]));
        });
        each_pack([&](int v, int i, const char *) {
            body[v][i] = loose[v][i].joined(pieces::offset_of(at[SD_IN + v]));
        });
    }

    SD_DEVICE void load() {
#pragma unroll
        for (int n = 0; n < inputs * edges; n++) {
            const int v = n % inputs, e = n / inputs;
            edge[v][e] = single::filled(!backward);
            if (has_edge[e])
                edge[v][e].load(at[SD_IN + v] + edge_offset(e) * single::bytes);
        }
        const auto load_each = [&](auto load) {
            each_pack([&](int v, int i, const char *from) {
                body[v][i] = input::filled(!backward);
                if (exists(i))
                    load(body[v][i], from);
            });
        };
        const auto addresses =
            reinterpret_cast<uintptr_t>(at[SD_IN]) | reinterpret_cast<uintptr_t>(at[inputs]);
        if (!Ragged || __builtin_expect(addresses % input::bytes == 0, 1))
            load_each([](input &to, const char *from) { to.load(from); });
        else if (Op::in == SOFTDOT_F32 || addresses % 4 == 0)
            load_each([](input &to, const char *from) { to.load_words(from); });
        else
            load_in_pieces();
    }
};

} // namespace sd

#endif
