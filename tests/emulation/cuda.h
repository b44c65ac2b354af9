// Lets CUDA source compile as host C++. driver.cpp plays the grid.
#pragma once

struct Index { unsigned x, y, z; };
struct Thread {
    Index thread, block, block_size, grid_size;
    void (*wait)(int threads);  // until all of the warp (32) or block (0) are here
    unsigned long long* exchange;
};

#ifndef DRIVER
static thread_local Thread* self;
#define threadIdx (self->thread)
#define blockIdx (self->block)
#define blockDim (self->block_size)
#define gridDim (self->grid_size)
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static thread_local

#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(exp) UNARY(exp2) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin)
UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);

inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.0f : a / b; }
inline float normal_exp2f(float x) { return x < -126 ? 0 : exp2f(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline float from_float16(unsigned short bits) {
    _Float16 half;
    __builtin_memcpy(&half, &bits, 2);
    return half;
}
inline unsigned short to_float16(float wide) {
    _Float16 half = wide;
    unsigned short bits;
    __builtin_memcpy(&bits, &half, 2);
    return bits;
}

inline void wait_for(int threads) {
    Thread* me = self;
    me->wait(threads);
    self = me;
}
inline void __syncthreads() { wait_for(0); }
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    __builtin_memcpy(self->exchange + threadIdx.x, &value, sizeof value);
    wait_for(32);
    __builtin_memcpy(&value, self->exchange + (threadIdx.x ^ distance), sizeof value);
    wait_for(32);
    return value;
}

#define ENTRY(kernel) \
    extern "C" void enter_##kernel(Thread* thread, void* argument) { \
        self = thread; \
        kernel(*(Launch*)argument); \
    }
#endif
