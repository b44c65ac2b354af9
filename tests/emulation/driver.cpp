// Stands in for the CUDA driver. A module's "code" is the path of a host library built from its
// source. Threads of kernels that synchronise are fibers, which take turns at each barrier.
#define DRIVER
#include "cuda.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

struct Kernel {
    void (*enter)(Thread*, void*);
    bool synchronises;
};

struct Fiber {
    ucontext_t context;
    Thread thread;
    int waiting_for;  // -1: running or done
    bool done;
};

enum { MOST_THREADS = 1024, STACK = 1 << 16, INVALID_VALUE = 1, NOT_FOUND = 500 };
static thread_local ucontext_t scheduler;
static thread_local Fiber* current;
static thread_local const Kernel* running;
static thread_local void* argument;
static std::atomic<long> launches;

static void wait(int threads) {
    current->waiting_for = threads;
    swapcontext(&current->context, &scheduler);
}

static void run_fiber() {
    running->enter(&current->thread, argument);
    current->done = true;
}

static bool release(Fiber* first, unsigned count, int barrier) {
    for (unsigned n = 0; n < count; ++n) {
        if (first[n].waiting_for != barrier) return false;
    }
    for (unsigned n = 0; n < count; ++n) first[n].waiting_for = -1;
    return true;
}

static void run_block(Thread model) {
    static thread_local std::vector<char> stacks(size_t(MOST_THREADS) * STACK);
    const unsigned count = model.block_size.x;
    std::vector<Fiber> fibers(count);
    for (unsigned n = 0; n < count; ++n) {
        Fiber& fiber = fibers[n];
        fiber.thread = model, fiber.thread.thread.x = n, fiber.waiting_for = -1;
        getcontext(&fiber.context);
        fiber.context.uc_stack = {&stacks[size_t(n) * STACK], 0, STACK};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, run_fiber, 0);
    }
    for (unsigned done = 0; done < count;) {
        for (Fiber& fiber : fibers) {
            if (fiber.done || fiber.waiting_for >= 0) continue;
            current = &fiber;
            swapcontext(&scheduler, &fiber.context);
            done += fiber.done;
        }
        bool moved = release(fibers.data(), count, 0);
        for (unsigned warp = 0; warp < count; warp += 32) moved |= release(&fibers[warp], 32, 32);
        if (!moved && done < count) {
            fputs("some threads never reach a barrier\n", stderr);
            abort();
        }
    }
}

extern "C" {
long launch_count() { return launches; }

int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuGetErrorName(int, const char** name) { return *name = "the emulated driver refused", 0; }

int cuLibraryLoadData(void** library, const char* path) {
    return (*library = dlopen(path, RTLD_NOW)) ? 0 : NOT_FOUND;
}

int cuLibraryGetKernel(Kernel** kernel, void* library, const char* name) {
    auto enter = (void (*)(Thread*, void*))dlsym(library, ("enter_" + std::string(name)).c_str());
    if (!enter) return NOT_FOUND;
    *kernel = new Kernel{enter, dlsym(library, "enter_held") != nullptr};
    return 0;
}

int cuLaunchKernel(const Kernel* kernel, unsigned width, unsigned height, unsigned depth,
                   unsigned threads, unsigned, unsigned, unsigned, void*, void** arguments, void**) {
    if (!width || !height || height > 65535 || depth != 1) return INVALID_VALUE;
    if (!threads || threads > MOST_THREADS || threads % 32) return INVALID_VALUE;
    ++launches;
    unsigned long long exchange[MOST_THREADS];
    running = kernel, argument = arguments[0];
    Thread thread = {{}, {}, {threads, 1, 1}, {width, height, 1}, wait, exchange};
    // Last block first: nothing may depend on their order.
    for (unsigned block = width * height; block--;) {
        thread.block = {block % width, block / width, 0};
        if (kernel->synchronises) {
            run_block(thread);
            continue;
        }
        for (thread.thread.x = 0; thread.thread.x < threads; ++thread.thread.x) {
            kernel->enter(&thread, argument);
        }
    }
    return 0;
}
}
