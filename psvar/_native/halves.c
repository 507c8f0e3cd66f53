#include "halves.h"

#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>

// Every processor with AVX2 has F16C, for which older compilers have no test.
int converts_float16(void) { return __builtin_cpu_supports("avx2"); }

__attribute__((target("avx,f16c"))) static void widen_float16(float *to, const uint16_t *from,
                                                              size_t size) {
    size_t i = 0;
    for (; i + 8 <= size; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + i))));
    for (; i < size; i++) to[i] = _cvtsh_ss(from[i]);
}

__attribute__((target("avx,f16c"))) static void narrow_float16(uint16_t *to, const float *from,
                                                               size_t size) {
    size_t i = 0;
    for (; i + 8 <= size; i += 8)
        _mm_storeu_si128((void *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    for (; i < size; i++) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}

__attribute__((target("avx,f16c"))) static void change_float16(float *to, const uint16_t *values,
                                                               const float *base, size_t size) {
    size_t i = 0;
    for (; i + 8 <= size; i += 8) {
        __m256 change = _mm256_cvtph_ps(_mm_loadu_si128((const void *)(values + i))) -
                        _mm256_loadu_ps(base + i);
        _mm256_storeu_ps(to + i,
                         _mm256_cvtph_ps(_mm256_cvtps_ph(change, _MM_FROUND_TO_NEAREST_INT)));
    }
    for (; i < size; i++)
        to[i] = _cvtsh_ss(_cvtss_sh(_cvtsh_ss(values[i]) - base[i], _MM_FROUND_TO_NEAREST_INT));
}
#else
int converts_float16(void) { return 0; }
#define widen_float16(to, from, size) __builtin_trap()
#define narrow_float16(to, from, size) __builtin_trap()
#define change_float16(to, values, base, size) __builtin_trap()
#endif

// A bfloat16 is the upper half of a float.
typedef union {
    uint32_t bits;
    float value;
} Float;

// A NaN stays one, as its lower half is 0: it has come from a bfloat16, or from the processor.
static inline uint32_t rounded(float value) {
    uint32_t bits = (Float){.value = value}.bits;
    return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
}

VECTORIZED static void widen_bfloat16(float *restrict to, const uint16_t *from, size_t size) {
    for (size_t i = 0; i < size; i++) to[i] = (Float){(uint32_t)from[i] << 16}.value;
}

VECTORIZED static void narrow_bfloat16(uint16_t *restrict to, const float *from, size_t size) {
    for (size_t i = 0; i < size; i++) to[i] = (uint16_t)(rounded(from[i]) >> 16);
}

VECTORIZED static void change_bfloat16(float *restrict to, const uint16_t *values,
                                       const float *base, size_t size) {
    for (size_t i = 0; i < size; i++)
        to[i] = (Float){rounded((Float){(uint32_t)values[i] << 16}.value - base[i])}.value;
}

static float widened(uint16_t half) {
    int exponent = half >> 10 & 31, digits = half & 1023;
    float size = exponent ? ldexpf(digits + 1024, exponent - 25) : ldexpf(digits, -24);
    return copysignf(exponent < 31 ? size : digits ? NAN : INFINITY, half >> 15 ? -1 : 1);
}

void widen(enum kind kind, float *to, const void *from, size_t size) {
    if (kind == BFLOAT16)
        widen_bfloat16(to, from, size);
    else if (converts_float16())
        widen_float16(to, from, size);
    else  // as another host may send them
        for (size_t i = 0; i < size; i++) to[i] = widened(((const uint16_t *)from)[i]);
}

void narrow(enum kind kind, void *to, const float *from, size_t size) {
    if (kind == FLOAT16)
        narrow_float16(to, from, size);
    else
        narrow_bfloat16(to, from, size);
}

void half_change(enum kind kind, float *to, const void *values, const float *base, size_t size) {
    if (kind == FLOAT16)
        change_float16(to, values, base, size);
    else
        change_bfloat16(to, values, base, size);
}

int narrow_exactly(enum kind kind, void *to, const float *from, size_t total) {
    _Alignas(64) float again[HALVES_IN_A_TILE];
    if (kind == FLOAT16 && !converts_float16()) return 0;
    for (size_t at = 0; at < total; at += HALVES_IN_A_TILE) {
        size_t size = total - at < HALVES_IN_A_TILE ? total - at : HALVES_IN_A_TILE;
        narrow(kind, (uint16_t *)to + at, from + at, size);
        widen(kind, again, (uint16_t *)to + at, size);
        if (memcmp(again, from + at, size * sizeof(float))) return 0;
    }
    return 1;
}

static PyObject *convert_float16(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer to, from;
    if (!PyArg_ParseTuple(args, "w*y*", &to, &from)) return NULL;
    if (to.len == 2 * from.len) widen(FLOAT16, to.buf, from.buf, (size_t)from.len / 2);
    if (from.len == 2 * to.len) narrow(FLOAT16, to.buf, from.buf, (size_t)to.len / 2);
    PyBuffer_Release(&to), PyBuffer_Release(&from);
    Py_RETURN_NONE;
}

PyMethodDef half_functions[] = {
    {"convert_float16", convert_float16, METH_VARARGS, "convert_float16(to, from), of float32"},
    {NULL, NULL, 0, NULL},
};
