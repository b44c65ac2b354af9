// What every kernel shares. Each thread works on LANES neighbouring elements at a time.

#define DEVICE __device__ __forceinline__
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)
#define EACH_OF(count) _Pragma("unroll") for (int held = 0; held < count; ++held)
#define EACH_PORT _Pragma("unroll") for (int port = 0; port < PORTS; ++port)
#define EACH_WORD _Pragma("unroll") for (int word = 0; word < Pack<T>::WORDS; ++word)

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
#endif

template <int SIZE> struct Bits;
template <> struct Bits<1> { typedef unsigned char Type; };
template <> struct Bits<2> { typedef unsigned short Type; };
template <> struct Bits<4> { typedef unsigned Type; };
template <> struct Bits<8> { typedef unsigned long long Type; };

// Elements stay packed in words until they are used, so that no load waits for an earlier one.
template <class T> struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack {
    typedef typename Bits<sizeof(T)>::Type Element;
    typedef typename Bits<sizeof(T) < 4 ? 4 : sizeof(T)>::Type Word;
    enum { PER_WORD = sizeof(Word) / sizeof(T), WORDS = LANES / PER_WORD };
    Word words[WORDS];

    DEVICE Element bits(int lane) const {
        return words[lane / PER_WORD] >> lane % PER_WORD * 8 * sizeof(T);
    }
    DEVICE void set_bits(int lane, Element element) {
        Word shifted = Word(element) << lane % PER_WORD * 8 * sizeof(T);
        words[lane / PER_WORD] = lane % PER_WORD ? words[lane / PER_WORD] | shifted : shifted;
    }
    DEVICE T operator[](int lane) const { return bitcast<T>(bits(lane)); }
    DEVICE void set(int lane, T element) { set_bits(lane, bitcast<Element>(element)); }
};

// The elements that a thread is at: `count` from position `first` of the box's first `loops` loops.
struct Place {
    unsigned first;
    int count, loops;
    long long offset[PORTS];
};

DEVICE unsigned divide(unsigned number, long long divisor) {
    return (__umulhi(number, unsigned(divisor)) + number) >> int(divisor >> 32);
}

// Moves every port to position `index` of the loops from `inner` up to `outer`.
DEVICE void advance(const Work& work, int inner, int outer, unsigned index, long long* offset) {
    _Pragma("unroll 1") for (int loop = inner; loop < outer - 1; ++loop) {
        unsigned rest = divide(index, work.divisor[loop]);
        unsigned step = index - rest * unsigned(work.extent[loop]);
        EACH_PORT offset[port] += step * work.port[port].stride[loop];
        index = rest;
    }
    EACH_PORT offset[port] += index * work.port[port].stride[outer - 1];
}

// Where each lane's element of one port is, counted from the first. Spare lanes repeat the last.
DEVICE void lane_offsets(const Work& work, int port, unsigned first, int count, int loops, long long* offset) {
    const long long* stride = work.port[port].stride;
    unsigned index[LANES];
    EACH_LANE {
        index[lane] = first + (lane < count ? lane : count - 1);
        offset[lane] = 0;
    }
    _Pragma("unroll 1") for (int loop = 0; loop < loops - 1; ++loop) EACH_LANE {
        unsigned rest = divide(index[lane], work.divisor[loop]);
        offset[lane] += (index[lane] - rest * unsigned(work.extent[loop])) * stride[loop];
        index[lane] = rest;
    }
    EACH_LANE offset[lane] += index[lane] * stride[loops - 1];
    _Pragma("unroll") for (int lane = LANES - 1; lane >= 0; --lane) offset[lane] -= offset[0];
}

// For vectors that run over the end of a loop. Inlined, these would triple the time to compile.
template <class T> __device__ __noinline__
Pack<T> gather(const Work& work, int port, const char* at, unsigned first, int count, int loops) {
    long long offset[LANES];
    lane_offsets(work, port, first, count, loops, offset);
    Pack<T> pack;
    EACH_LANE pack.set_bits(lane, *(const typename Pack<T>::Element*)(at + offset[lane]));
    return pack;
}

template <class T> __device__ __noinline__
void scatter(const Work& work, int port, char* at, unsigned first, int count, int loops, Pack<T> pack) {
    long long offset[LANES];
    lane_offsets(work, port, first, count, loops, offset);
    EACH_LANE if (lane < count) *(typename Pack<T>::Element*)(at + offset[lane]) = pack.bits(lane);
}

// Starts a load. `spread` completes it.
template <class T, bool ONE_LOOP>
DEVICE Pack<T> load(const Work& work, int port, const Place& place) {
    typedef typename Pack<T>::Element Element;
    const char* at = (const char*)work.port[port].address + place.offset[port];
    const int mode = work.port[port].mode, count = mode == UNUSED ? 0 : place.count;
    Pack<T> pack = {};
    if (mode == VECTOR && count == LANES) {
        pack = *(const Pack<T>*)at;
    } else if (mode == SPLAT) {
        if (count > 0) pack.words[0] = *(const Element*)at;
    } else if (!ONE_LOOP && mode == WRAPPING) {
        if (count > 0) pack = gather<T>(work, port, at, place.first, count, place.loops);
    } else {
        const long long stride = work.port[port].stride[0];
        EACH_LANE pack.set_bits(lane, lane < count ? *(const Element*)(at + lane * stride) : 0);
    }
    return pack;
}

template <class T> DEVICE void spread(const Work& work, int port, Pack<T>& pack) {
    const unsigned copies = sizeof(T) == 1 ? 0x01010101 : sizeof(T) == 2 ? 0x00010001 : 1;
    const auto repeated = pack.words[0] * copies;
    EACH_WORD pack.words[word] = int(work.port[port].mode) == SPLAT ? repeated : pack.words[word];
}

template <class T, bool ONE_LOOP>
DEVICE void store(const Work& work, int port, const Place& place, const Pack<T>& pack) {
    char* at = (char*)work.port[port].address + place.offset[port];
    const int mode = work.port[port].mode, count = mode == UNUSED ? 0 : place.count;
    if (mode == VECTOR && count == LANES) {
        *(Pack<T>*)at = pack;
    } else if (!ONE_LOOP && mode == WRAPPING) {
        if (count > 0) scatter<T>(work, port, at, place.first, count, place.loops, pack);
    } else {
        const long long stride = work.port[port].stride[0];
        EACH_LANE if (lane < count) *(typename Pack<T>::Element*)(at + lane * stride) = pack.bits(lane);
    }
}

DEVICE int lanes_within(long long remaining) { return remaining < LANES ? int(remaining) : LANES; }

// An elementwise thread's place. In a transpose a warp takes 16 rows of 2 vectors, so that both
// the port that runs along the rows and the one that runs across them touch whole sectors.
DEVICE Place place_of(const Work& work, unsigned item) {
    Place place = {item * LANES, 0, int(work.rank), {}};
    place.count = lanes_within(work.count - place.first);
    if (work.tiles[0]) {
        unsigned tile = item / THREADS, band = divide(tile, work.tile_divisor[0]);
        unsigned plane = divide(band, work.tile_divisor[1]), within = item % THREADS;
        unsigned x = ((tile - band * unsigned(work.tiles[0])) * TILE_VECTORS + within / 16 % TILE_VECTORS) * LANES;
        unsigned y = (band - plane * unsigned(work.tiles[1])) * TILE_ROWS + within / (16 * TILE_VECTORS) * 16 + within % 16;
        place.first = (plane * unsigned(work.extent[1]) + y) * unsigned(work.extent[0]) + x;
        place.count = y < work.extent[1] ? lanes_within(work.extent[0] - x) : 0;
    }
    advance(work, 0, place.loops, place.first, place.offset);
    return place;
}

// A thread's share of a reduction: `threads` of them work on each row.
struct Row {
    unsigned number;
    int thread, threads;
    bool exists;
    long long offset[PORTS];
};

DEVICE Row row_of(const Work& work, unsigned first) {
    Row row = {first + (threadIdx.x >> work.row_shift), 0, 1 << work.row_shift, false, {}};
    row.thread = threadIdx.x & (row.threads - 1);
    row.exists = row.number < work.count;
    advance(work, work.row_rank, work.rank, row.number, row.offset);
    return row;
}

template <bool ONE_LOOP> DEVICE Place place_in(const Work& work, const Row& row, unsigned vector) {
    Place place = {vector * LANES, 0, ONE_LOOP ? 1 : int(work.row_rank), {}};
    place.count = row.exists ? lanes_within(work.length - place.first) : 0;
    EACH_PORT place.offset[port] = row.offset[port];
    advance(work, 0, place.loops, place.first, place.offset);
    return place;
}

template <class T> DEVICE void store_for_row(const Work& work, int port, const Row& row, T value) {
    if (row.exists && row.thread == 0 && blockIdx.x == 0 && work.port[port].address) {
        *(T*)(work.port[port].address + row.offset[port]) = value;
    }
}

// Gives all of a row's threads the combination of their values, always in the same order.
template <class T, class Combine> DEVICE T across(const Row& row, T value, Combine combine) {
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
template <class T> DEVICE T* partials(const Work& work, const Row& row, int number) {
    return (T*)(work.partials + (number * work.count + row.number) * work.splits * 8);
}

template <class T> DEVICE void leave_partial(const Work& work, const Row& row, int number, T value) {
    if (row.thread == 0) partials<T>(work, row, number)[blockIdx.x] = value;
}

template <class T, class Combine>
DEVICE T from_partials(const Work& work, const Row& row, int number, T value, Combine combine) {
    _Pragma("unroll 1") for (int part = row.thread; part < work.splits; part += row.threads) {
        value = combine(value, partials<T>(work, row, number)[part]);
    }
    return value;
}
