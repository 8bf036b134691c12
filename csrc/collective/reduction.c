/* The loops are plain C, inlined into one function for each instruction set. */
#include "collective/reduction.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTORISED _Pragma("omp simd")

/* The bytes of each input that are folded at a time, so that partial results stay in L1. */
enum {
    BLOCK = 2048
};

/* ---- Two inputs ---- */

#define LOOP(type, expression)                                                                     \
    {                                                                                              \
        size_t length = size / sizeof(type);                                                       \
        VECTORISED                                                                                 \
        for (size_t index = 0; index < length; index++) {                                          \
            type a = ((const type *)left)[index];                                                  \
            type b = ((const type *)right)[index];                                                 \
            ((type *)out)[index] = (type)(expression);                                             \
        }                                                                                          \
        return;                                                                                    \
    }

/* Processors disagree on the sign and payload of a NaN. */
#define TIDY(type, value) ((value) != (value) ? (type)NAN : (value))

#define INTEGERS(bits, is_signed)                                                                  \
    if (operation == RT_SUM)                                                                       \
        LOOP(uint##bits##_t, a + b)                                                                \
    if (operation == RT_PRODUCT)                                                                   \
        LOOP(uint##bits##_t, 1u * a * b)                                                           \
    if (operation == RT_MINIMUM && (is_signed))                                                    \
        LOOP(int##bits##_t, a < b ? a : b)                                                         \
    if (operation == RT_MINIMUM)                                                                   \
        LOOP(uint##bits##_t, a < b ? a : b)                                                        \
    if (is_signed)                                                                                 \
        LOOP(int##bits##_t, a > b ? a : b)                                                         \
    LOOP(uint##bits##_t, a > b ? a : b)

#define REALS(type)                                                                                \
    if (operation == RT_SUM)                                                                       \
        LOOP(type, TIDY(type, a + b))                                                              \
    if (operation == RT_PRODUCT)                                                                   \
        LOOP(type, TIDY(type, (a) * (b)))                                                          \
    if (operation == RT_MINIMUM)                                                                   \
        LOOP(type, isunordered(a, b) ? (type)NAN : (a < b ? a : b))                                \
    LOOP(type, isunordered(a, b) ? (type)NAN : (a > b ? a : b))

#define COMPLEX_PRODUCTS(type)                                                                     \
    for (size_t index = 0; index < size / sizeof(type); index += 2) {                              \
        const type *a = (const type *)left + index;                                                \
        const type *b = (const type *)right + index;                                               \
        type real = a[0] * b[0] - a[1] * b[1];                                                     \
        type imaginary = a[0] * b[1] + a[1] * b[0];                                                \
        ((type *)out)[index] = TIDY(type, real);                                                   \
        ((type *)out)[index + 1] = TIDY(type, imaginary);                                          \
    }

/* Built for the baseline alone, where no compiler can fuse a product with a sum on x86-64. */
__attribute__((noinline)) static void multiply_complex(rt_element element, const void *left,
                                                       const void *right, size_t size, void *out)
{
    if (element == RT_COMPLEX64) {
        COMPLEX_PRODUCTS(float)
    } else {
        COMPLEX_PRODUCTS(double)
    }
}

INLINE void combine(rt_operator operation, rt_element element, const void *left, const void *right,
                    size_t size, void *out)
{
    if (operation == RT_AND)
        LOOP(uint8_t, (a) & (b))
    if (operation == RT_OR)
        LOOP(uint8_t, a | b)
    if (operation == RT_XOR)
        LOOP(uint8_t, a ^ b)
    switch (element) {
    case RT_INT8:
    case RT_UINT8:
        INTEGERS(8, element == RT_INT8)
    case RT_INT16:
    case RT_UINT16:
        INTEGERS(16, element == RT_INT16)
    case RT_INT32:
    case RT_UINT32:
        INTEGERS(32, element == RT_INT32)
    case RT_INT64:
    case RT_UINT64:
        INTEGERS(64, element == RT_INT64)
    case RT_FLOAT32:
        REALS(float)
    case RT_FLOAT64:
        REALS(double)
    default:
        multiply_complex(element, left, right, size, out);
    }
}

INLINE void divide(rt_element element, unsigned divisor, size_t size, void *values)
{
    if (element == RT_FLOAT32) {
        for (size_t index = 0; index < size / sizeof(float); index++)
            ((float *)values)[index] /= (float)divisor;
    } else {
        for (size_t index = 0; index < size / sizeof(double); index++)
            ((double *)values)[index] /= divisor;
    }
}

/* ---- 16-bit floats ---- */

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void widen_float16(const uint16_t *from, size_t length, float *to)
{
    for (size_t index = 0; index < length; index++) {
        uint32_t half = from[index];
        uint32_t magnitude = half & 0x7fff;
        uint32_t rebias = magnitude >= 0x7c00 ? (255 - 31) << 23 : (127 - 15) << 23;
        uint32_t normal = (magnitude << 13) + rebias;
        uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
        to[index] = float_of((half & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
    }
}

static void narrow_float16(const float *from, size_t length, uint16_t *to)
{
    for (size_t index = 0; index < length; index++) {
        uint32_t bits = bits_of(from[index]);
        uint32_t magnitude = bits & 0x7fffffff;
        uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        /* The last place of 0.5 is the smallest subnormal, so the addition does the rounding. */
        uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
        uint32_t half = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
        half = half > 0x7c00 ? 0x7c00 : half;
        half = magnitude > bits_of(INFINITY) ? 0x7e00 : half;
        to[index] = (uint16_t)(bits >> 31 << 15 | half);
    }
}

typedef struct float16_converter {
    void (*widen)(const uint16_t *from, size_t length, float *to);
    void (*narrow)(const float *from, size_t length, uint16_t *to);
} float16_converter;

INLINE void widen(rt_element element, float16_converter float16, const void *from, size_t length,
                  float *to)
{
    if (element == RT_FLOAT16) {
        float16.widen(from, length, to);
        return;
    }
    for (size_t index = 0; index < length; index++)
        to[index] = float_of((uint32_t)((const uint16_t *)from)[index] << 16);
}

/* The one NaN that `combine` gives has no low bits, so rounding keeps it. */
INLINE void narrow(rt_element element, float16_converter float16, const float *from, size_t length,
                   void *to)
{
    if (element == RT_FLOAT16) {
        float16.narrow(from, length, to);
        return;
    }
    for (size_t index = 0; index < length; index++) {
        uint32_t bits = bits_of(from[index]);
        ((uint16_t *)to)[index] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

/* ---- Any number of inputs ---- */

INLINE void fold(const rt_reduction *how, float16_converter float16, const char *const *inputs,
                 size_t count, size_t size, char *out)
{
    _Alignas(64) float partial[BLOCK / 2], widened[BLOCK / 2];
    bool is_half = rt_element_is_half(how->element);
    rt_element element = is_half ? RT_FLOAT32 : how->element;
    for (size_t offset = 0; offset < size; offset += BLOCK) {
        size_t block = size - offset < BLOCK ? size - offset : BLOCK;
        size_t working = is_half ? 2 * block : block;
        const void *left = inputs[0] + offset;
        void *result = partial;
        if (how->wide_inputs)
            memcpy(partial, inputs[0] + 2 * offset, working);
        else if (is_half)
            widen(how->element, float16, left, block / 2, partial);
        left = is_half ? partial : left;
        for (size_t input = 1; input < count; input++) {
            const void *right = inputs[input] + offset;
            if (input < how->wide_inputs) {
                right = inputs[input] + 2 * offset;
            } else if (is_half) {
                widen(how->element, float16, right, block / 2, widened);
                right = widened;
            } else if (input == count - 1) {
                result = out + offset;
            }
            combine(how->operation, element, left, right, working, result);
            left = result;
        }
        if (how->divisor > 1)
            divide(element, how->divisor, working, result);
        if (how->wide_out)
            memcpy(out + 2 * offset, partial, working);
        else if (is_half)
            narrow(how->element, float16, partial, block / 2, out + offset);
    }
}

__attribute__((noinline)) static void fold_portably(const rt_reduction *how,
                                                    const char *const *inputs, size_t count,
                                                    size_t size, char *out)
{
    fold(how, (float16_converter){widen_float16, narrow_float16}, inputs, count, size, out);
}

/* A framework may have told this thread to flush subnormals to zero, so both set the mode. */
#ifdef __x86_64__

#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 static void widen_with_f16c(const uint16_t *from, size_t length, float *to)
{
    size_t done = 0;
    for (; done + 8 <= length; done += 8)
        _mm256_storeu_ps(to + done, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + done))));
    for (; done < length; done++)
        to[done] = _cvtsh_ss(from[done]);
}

AVX2 static void narrow_with_f16c(const float *from, size_t length, uint16_t *to)
{
    size_t done = 0;
    for (; done + 8 <= length; done += 8) {
        __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + done), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((void *)(to + done), halves);
    }
    for (; done < length; done++)
        to[done] = _cvtss_sh(from[done], _MM_FROUND_TO_NEAREST_INT);
}

AVX2 static void fold_with_avx2(const rt_reduction *how, const char *const *inputs, size_t count,
                                size_t size, char *out)
{
    fold(how, (float16_converter){widen_with_f16c, narrow_with_f16c}, inputs, count, size, out);
}

static void fold_in_default_mode(const rt_reduction *how, const char *const *inputs, size_t count,
                                 size_t size, char *out)
{
    unsigned mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
    /* Every processor with AVX2 has F16C, which not every compiler can ask about. */
    if (!how->portable && __builtin_cpu_supports("avx2"))
        fold_with_avx2(how, inputs, count, size, out);
    else
        fold_portably(how, inputs, count, size, out);
    _mm_setcsr(mode);
}

#else

#include <fenv.h>

static void fold_in_default_mode(const rt_reduction *how, const char *const *inputs, size_t count,
                                 size_t size, char *out)
{
    fenv_t mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    fold_portably(how, inputs, count, size, out);
    fesetenv(&mode);
}

#endif

void rt_reduce(const rt_reduction *how, const char *const *inputs, size_t count, size_t size,
               char *out)
{
    if (count == 1 && !how->wide_out && !how->wide_inputs)
        memmove(out, inputs[0], size);
    else
        fold_in_default_mode(how, inputs, count, size, out);
}
