// What every kernel shares. A thread works at N places at a time, on L neighbouring elements each.

#define DEVICE __device__ __forceinline__
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

struct Strided { long long address; PortNumber mode, stride[BOX_RANK]; };
static_assert(sizeof(PortNumber) == 8 || sizeof(Strided) == NARROW_PORT, "as the host packs it");
struct Work : Box { Strided port[PORTS]; };
struct Launch { Work work[BOXES]; };

template <class To, class From> DEVICE To bitcast(From from) {
    union { From from; To to; } both = {from};
    return both.to;
}

#ifdef __CUDA_ARCH__
DEVICE float from_float16(unsigned short bits) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
}
DEVICE unsigned short to_float16(float wide) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return bits;
}
DEVICE float normal_exp2f(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}
#endif

template <int SIZE> struct Bits;
template <> struct Bits<1> { typedef unsigned char Type; };
template <> struct Bits<2> { typedef unsigned short Type; };
template <> struct Bits<4> { typedef unsigned Type; };
template <> struct Bits<8> { typedef unsigned long long Type; };

// Elements stay packed in words until they are used, so that no load waits for an earlier one.
template <class T, int L> struct alignas(sizeof(T) * L < 16 ? sizeof(T) * L : 16) Pack {
    enum { PER_WORD = L > 1 && sizeof(T) < 4 ? 4 / sizeof(T) : 1, WORDS = L / PER_WORD };
    typedef typename Bits<sizeof(T)>::Type Element;
    typedef typename Bits<sizeof(T) * PER_WORD>::Type Word;
    Word words[WORDS];

    DEVICE T operator[](int lane) const {
        return bitcast<T>(Element(words[lane / PER_WORD] >> lane % PER_WORD * 8 * sizeof(T)));
    }
    // Lanes are set in order.
    DEVICE void set(int lane, T element) {
        Word shifted = Word(bitcast<Element>(element)) << lane % PER_WORD * 8 * sizeof(T);
        words[lane / PER_WORD] = lane % PER_WORD ? words[lane / PER_WORD] | shifted : shifted;
    }
};

// How far each port is from its address, in bytes. The host sees to it that `Offset` is wide enough.
template <int N, class Offset> struct Places {
    bool exists[N];
    Offset offset[N][PORTS];
};

DEVICE unsigned divide(unsigned number, long long divisor) {
    return (__umulhi(number, unsigned(divisor)) + number) >> int(divisor >> 32);
}

// Moves each place to its position `index` in the loops from `inner` up to `outer`.
template <int N, class Offset>
DEVICE void advance(const Work& work, int inner, int outer, unsigned* index, Places<N, Offset>& places) {
    _Pragma("unroll 1") for (int loop = inner; loop < outer - 1; ++loop) EACH(n, N) {
        const unsigned rest = divide(index[n], work.divisor[loop]);
        const unsigned step = index[n] - rest * unsigned(work.extent[loop]);
        EACH(port, PORTS) places.offset[n][port] += step * Offset(work.port[port].stride[loop]);
        index[n] = rest;
    }
    EACH(n, N) EACH(port, PORTS) {
        places.offset[n][port] += index[n] * Offset(work.port[port].stride[outer - 1]);
    }
}

DEVICE char* address(const Work& work, int port, unsigned offset) {
    return (char*)work.port[port].address + int(offset);
}
DEVICE char* address(const Work& work, int port, long long offset) {
    return (char*)work.port[port].address + offset;
}

// A load waits for an earlier one into the same register, even if that one is switched off. So an
// element to repeat gets a register of its own, where a thread has only one place and can spare it.
template <class T, int L, int N> struct Loaded : Pack<T, L> {
    typename Pack<T, L>::Word apart;
    DEVICE auto& element() { return N == 1 ? apart : this->words[0]; }
};

// Starts a load. `spread` completes it.
template <class T, int L, int N, class Offset>
DEVICE Loaded<T, L, N> load(const Work& work, int port, const Places<N, Offset>& places, int n) {
    const char* at = address(work, port, places.offset[n][port]);
    const int mode = work.port[port].mode;
    Loaded<T, L, N> loaded = {};
    Pack<T, L>& pack = loaded;
    if (places.exists[n] & (L > 1 ? mode == VECTOR : mode != UNUSED)) pack = *(const Pack<T, L>*)at;
    if (places.exists[n] & (L > 1 && mode == SPLAT)) loaded.element() = *(const typename Pack<T, L>::Element*)at;
    return loaded;
}

template <class T, int L, int N> DEVICE void spread(const Work& work, int port, Loaded<T, L, N>& loaded) {
    const unsigned copies = sizeof(T) == 1 ? 0x01010101 : sizeof(T) == 2 ? 0x00010001 : 1;
    const auto repeated = loaded.element() * copies;
    // Whichever load was switched off has left zeros.
    const bool repeats = L > 1 && (N == 1 || int(work.port[port].mode) == SPLAT);
    EACH(word, (Pack<T, L>::WORDS)) {
        loaded.words[word] = !repeats ? loaded.words[word] : N == 1 ? loaded.words[word] | repeated : repeated;
    }
}

template <class T, int L, class Where>
DEVICE void store(const Work& work, int port, const Where& places, int n, const Pack<T, L>& pack) {
    if (places.exists[n] & (int(work.port[port].mode) != UNUSED)) {
        *(Pack<T, L>*)address(work, port, places.offset[n][port]) = pack;
    }
}

// An elementwise thread's places in one block's share. In a transpose that is a square, of which a
// warp takes 8 by 4 at a time, so that ports which run either way touch few sectors.
template <int L, int N> DEVICE Places<N, unsigned> places_of(const Work& work, unsigned share) {
    Places<N, unsigned> places = {};
    unsigned index[N];
    if (L == 1 && work.tiles[0]) {
        const unsigned band = divide(share, work.tile_divisor[0]);
        const unsigned plane = divide(band, work.tile_divisor[1]);
        const unsigned width = work.extent[0], height = work.extent[1];
        const unsigned y = (band - plane * unsigned(work.tiles[1])) * TILE + threadIdx.x / 8;
        EACH(n, N) {
            const unsigned x = (share - band * unsigned(work.tiles[0])) * TILE + n * 8 + threadIdx.x % 8;
            index[n] = (plane * height + y) * width + x;
            places.exists[n] = x < width && y < height;
        }
    } else EACH(n, N) {
        index[n] = ((share * N + n) * THREADS + threadIdx.x) * L;
        places.exists[n] = index[n] < unsigned(work.count);
    }
    advance(work, 0, work.rank, index, places);
    return places;
}

// A thread's share of a reduction: `threads` of them work on each row.
template <class Offset> struct Row : Places<1, Offset> {
    unsigned number;
    int thread, threads;
};

template <class Offset> DEVICE Row<Offset> row_of(const Work& work, unsigned first) {
    Row<Offset> row = {};
    unsigned index = row.number = first + (threadIdx.x >> int(work.row_shift));
    row.threads = 1 << int(work.row_shift);
    row.thread = threadIdx.x & (row.threads - 1);
    row.exists[0] = row.number < unsigned(work.count);
    advance(work, work.row_rank, work.rank, &index, row);
    return row;
}

template <int L, int N, class Offset>
DEVICE Places<N, Offset> places_in(const Work& work, const Row<Offset>& row, int loops, unsigned first) {
    Places<N, Offset> places;
    unsigned index[N];
    EACH(n, N) {
        index[n] = (first + n * row.threads + row.thread) * L;
        places.exists[n] = row.exists[0] & (index[n] < unsigned(work.length));
        EACH(port, PORTS) places.offset[n][port] = row.offset[0][port];
    }
    advance(work, 0, loops, index, places);
    return places;
}

template <class T, class Row>
DEVICE void store_for_row(const Work& work, int port, const Row& row, T value) {
    if (row.exists[0] && row.thread == 0 && blockIdx.x == 0 && work.port[port].address) {
        *(T*)address(work, port, row.offset[0][port]) = value;
    }
}

// Gives all of a row's threads the combination of their values, always in the same order.
template <class T, class Row, class Combine> DEVICE T across(const Row& row, T value, Combine combine) {
    __shared__ T of_warp[32];
    _Pragma("unroll") for (int distance = 16; distance; distance /= 2) {
        if (distance < row.threads) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    }
    if (row.threads > 32) {
        __syncthreads();
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
        __syncthreads();
        const T* warps = of_warp + (threadIdx.x - row.thread) / 32;
        value = warps[threadIdx.x & (row.threads / 32 - 1)];
        _Pragma("unroll 1") for (int distance = row.threads / 64; distance; distance /= 2) {
            value = combine(value, __shfl_xor_sync(~0u, value, distance));
        }
    }
    return value;
}

// Where the blocks that share a long row leave their parts of reduction `number`.
template <class T, class Row> DEVICE T* partials(const Work& work, const Row& row, int number) {
    return (T*)(work.partials + (number * work.count + row.number) * work.splits * 8);
}

template <class T, class Row>
DEVICE void leave_partial(const Work& work, const Row& row, int number, T value) {
    if (row.thread == 0) partials<T>(work, row, number)[blockIdx.x] = value;
}

template <class T, class Row, class Combine>
DEVICE T from_partials(const Work& work, const Row& row, int number, T value, Combine combine) {
    _Pragma("unroll 1") for (int part = row.thread; part < work.splits; part += row.threads) {
        value = combine(value, partials<T>(work, row, number)[part]);
    }
    return value;
}
