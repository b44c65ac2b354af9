/* Runs a fused model in ONNX Runtime's C interface, without and with its compiled library.

     onnxfuse optimize samples/residual_block.onnxtxt -o block.onnx
     onnxfuse compile block.onnx -o libblock.so
     cc samples/run_library.c -I ORT_HEADERS -L ORT_LIBRARIES -lonnxruntime -lm -o run_library
     ./run_library block.onnx ./libblock.so [PROFILE_PREFIX]

   Inputs and the first output must be float32. Open dimensions are set to 1. */

#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_INPUTS = 8, MOST_DIMS = 8 };

static const OrtApi *api;
static OrtAllocator *allocator;

static void stop(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) stop(api->GetErrorMessage(status));
}

static float *elements_of(OrtValue *value, size_t *count) {
    void *data;
    check(api->GetTensorSizeInBytes(value, count));
    check(api->GetTensorMutableData(value, &data));
    *count /= sizeof(float);
    return data;
}

static OrtValue *make_input(const OrtSession *session, size_t position) {
    OrtTypeInfo *type;
    const OrtTensorTypeAndShapeInfo *tensor;
    int64_t dims[MOST_DIMS];
    size_t rank, count;
    OrtValue *value;
    check(api->SessionGetInputTypeInfo(session, position, &type));
    check(api->CastTypeInfoToTensorInfo(type, &tensor));
    check(api->GetDimensionsCount(tensor, &rank));
    if (rank > MOST_DIMS) stop("an input has too many dimensions");
    check(api->GetDimensions(tensor, dims, rank));
    api->ReleaseTypeInfo(type);
    for (size_t axis = 0; axis < rank; ++axis) dims[axis] = dims[axis] < 0 ? 1 : dims[axis];
    check(api->CreateTensorAsOrtValue(allocator, dims, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                      &value));
    float *data = elements_of(value, &count);
    for (size_t n = 0; n < count; ++n) data[n] = sinf((float)(n % 1000 + position));
    return value;
}

/* Loads the model, and returns its first output. */
static OrtValue *run(const OrtEnv *env, const char *model, const OrtSessionOptions *options) {
    OrtSession *session;
    char *names[MOST_INPUTS], *output_name;
    OrtValue *inputs[MOST_INPUTS], *output = NULL;
    size_t count;
    check(api->CreateSession(env, model, options, &session));
    check(api->SessionGetInputCount(session, &count));
    if (count > MOST_INPUTS) stop("the model has too many inputs");
    for (size_t n = 0; n < count; ++n) {
        check(api->SessionGetInputName(session, n, allocator, &names[n]));
        inputs[n] = make_input(session, n);
    }
    check(api->SessionGetOutputName(session, 0, allocator, &output_name));
    check(api->Run(session, NULL, (const char *const *)names, (const OrtValue *const *)inputs,
                   count, (const char *const *)&output_name, 1, &output));
    for (size_t n = 0; n < count; ++n) {
        check(api->AllocatorFree(allocator, names[n]));
        api->ReleaseValue(inputs[n]);
    }
    check(api->AllocatorFree(allocator, output_name));
    api->ReleaseSession(session);
    return output;
}

int main(int argc, char **argv) {
    OrtEnv *env;
    OrtSessionOptions *options;
    if (argc < 3) stop("usage: run_library FUSED_MODEL LIBRARY [PROFILE_PREFIX]");
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!api) stop("this ONNX Runtime is older than its header");
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "sample", &env));
    check(api->CreateSessionOptions(&options));

    OrtValue *plain = run(env, argv[1], options);
    if (argc > 3) check(api->EnableProfiling(options, argv[3]));

    /* This call is all that a program needs to add. */
    check(api->RegisterCustomOpsLibrary_V2(options, argv[2]));
    OrtValue *fused = run(env, argv[1], options);

    size_t count, wrong = 0;
    const float *expected = elements_of(plain, &count), *actual = elements_of(fused, &count);
    for (size_t n = 0; n < count; ++n) {
        wrong += !(fabsf(actual[n] - expected[n]) <= 1e-5f * (1 + fabsf(expected[n])));
    }
    printf("%zu of %zu outputs agree\n", count - wrong, count);

    api->ReleaseValue(plain);
    api->ReleaseValue(fused);
    api->ReleaseSessionOptions(options);
    api->ReleaseEnv(env);
    return wrong != 0;
}
