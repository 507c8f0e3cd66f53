#include "pieces.h"

#include "halves.h"

#include <float.h>
#include <math.h>
#if defined(__x86_64__) && defined(__GLIBC__)
#include <emmintrin.h>
#endif

enum { TILE_BYTES = HALVES_IN_A_TILE * sizeof(float), LEAST_BYTES_PAST_CACHE = 16 << 10 };

#define real float
#define NAME(name) name##_32
#define FABS fabsf
#define LARGEST FLT_MAX
#include "sums.h"
#define real double
#define NAME(name) name##_64
#define FABS fabs
#define LARGEST DBL_MAX
#include "sums.h"

#define number float
#define NAME(name) name##_32
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#include "folds.h"
#define number double
#define NAME(name) name##_64
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#include "folds.h"
#define number int32_t
#define bits uint32_t
#define NAME(name) name##_int32
#define LOWEST INT32_MIN
#define HIGHEST INT32_MAX
#include "folds.h"
#define number int64_t
#define bits uint64_t
#define NAME(name) name##_int64
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#include "folds.h"
#define number int8_t
#define bits uint8_t
#define NAME(name) name##_bytes
#define LOWEST 0
#define HIGHEST 0
#include "folds.h"

// Returns how many bytes it has copied. AMD's cores get a line from memory three times as fast as
// from the cache of another die, so a ring is written with non-temporal stores. Sums stay in the
// cache, as they would lose as much within a die as they gain between two.
static size_t copy_past_cache(const Piece *piece, const char *from) {
    size_t at = 0;
#if defined(__x86_64__) && defined(__GLIBC__)
    int is_worth = piece->has_readers && piece->size >= LEAST_BYTES_PAST_CACHE;
    if (!is_worth || (uintptr_t)piece->outs[0] % 16 || !__builtin_cpu_is("amd")) return 0;
    for (; at + TILE_BYTES <= piece->size; at += TILE_BYTES) {
        for (size_t i = at; i < at + TILE_BYTES; i += 16)
            _mm_stream_si128((void *)(piece->outs[0] + i), _mm_loadu_si128((void *)(from + i)));
        for (int out = 1; out < piece->out_count; out++)
            memmove(piece->outs[out] + at, from + at, TILE_BYTES);
    }
    _mm_sfence();  // as a counter's store may overtake these
#endif
    return at;
}

int sum_piece(const Piece *piece) {
    int is_extreme = piece->flags & (IS_MIN | IS_MAX);
    if (piece->carry) return mean_of_integers(piece);
    if (piece->kind == INT32) return fold_piece_int32(piece);
    if (piece->kind == INT64) return fold_piece_int64(piece);
    if (piece->kind == FLOAT64) return is_extreme ? fold_piece_64(piece) : sum_piece_64(piece);
    if (piece->kind != BYTES) return is_extreme ? fold_piece_32(piece) : sum_piece_32(piece);
    int is_lone = piece->order_count == 1 && (piece->order[0] || piece->term_count == 1);
    if (!is_lone) return fold_piece_bytes(piece);
    const char *from = piece->order[0] ? ADDRESS(piece->order[0]) : piece->terms[0].data;
    size_t done = copy_past_cache(piece, from);
    for (int out = 0; out < piece->out_count; out++)
        memmove(piece->outs[out] + done, from + done, piece->size - done);
    return 0;
}
