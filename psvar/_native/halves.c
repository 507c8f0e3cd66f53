#include "halves.h"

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
#else
int converts_float16(void) { return 0; }
#define widen_float16(to, from, size) __builtin_trap()
#define narrow_float16(to, from, size) __builtin_trap()
#endif

// A bfloat16 is the upper half of a float.
VECTORIZED static void widen_bfloat16(float *restrict to, const uint16_t *from, size_t size) {
    for (size_t i = 0; i < size; i++) {
        uint32_t bits = (uint32_t)from[i] << 16;
        memcpy(to + i, &bits, sizeof bits);
    }
}

VECTORIZED static void narrow_bfloat16(uint16_t *restrict to, const float *from, size_t size) {
    for (size_t i = 0; i < size; i++) {
        uint32_t bits;
        memcpy(&bits, from + i, sizeof bits);
        uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1), quiet_nan = bits | 0x400000;
        to[i] = (uint16_t)((from[i] == from[i] ? rounded : quiet_nan) >> 16);
    }
}

void widen(enum kind kind, float *to, const void *from, size_t size) {
    if (kind == FLOAT16)
        widen_float16(to, from, size);
    else
        widen_bfloat16(to, from, size);
}

void narrow(enum kind kind, void *to, const float *from, size_t size) {
    if (kind == FLOAT16)
        narrow_float16(to, from, size);
    else
        narrow_bfloat16(to, from, size);
}
