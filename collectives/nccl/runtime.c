/* Local steps pass through the host, which is simple and slow: a backend would use kernels. */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* -- load -- */
/* Element i, as an unsigned integer. CUDA's hosts are little-endian. */
static uint64_t load(const unsigned char *data, size_t i, size_t width)
{
  uint64_t value = 0;
  memcpy(&value, data + i * width, width);
  return value;
}

/* -- store -- */
static void store(unsigned char *data, size_t i, size_t width, uint64_t value)
{
  memcpy(data + i * width, &value, width);
}

/* -- transpose -- */
static ncclResult_t transpose(workspace *w, size_t width, int ndim, const long long *shape,
                              const long long *order)
{
  unsigned char *old;
  TRY(replace(w, w->bytes, &old));
  for (size_t i = 0; i < w->bytes / width; i++) {
    size_t rest = i, from = 0;
    for (int d = ndim - 1; d >= 0; d--) {
      size_t stride = 1;
      for (int inner = order[d] + 1; inner < ndim; inner++) stride *= shape[inner];
      from += rest % shape[order[d]] * stride;
      rest /= shape[order[d]];
    }
    memcpy(w->host + i * width, old + from * width, width);
  }
  free(old);
  return ncclSuccess;
}

/* -- convert_integers -- */
static ncclResult_t convert_integers(workspace *w, int from_bits, int to_bits, int is_signed)
{
  size_t from = (from_bits + 7) / 8, to = (to_bits + 7) / 8, count = w->bytes / from;
  unsigned char *old;
  TRY(replace(w, count * to, &old));
  for (size_t i = 0; i < count; i++) {
    uint64_t value = load(old, i, from) & ((1ull << from_bits) - 1);
    if (is_signed && value >> (from_bits - 1)) value -= 1ull << from_bits;
    store(w->host, i, to, value & ((1ull << to_bits) - 1));
  }
  free(old);
  return ncclSuccess;
}

/* -- format -- */
/* A float of up to 16 bits, and the codes to which four values round. */
typedef struct {
  int bits, fraction, least_exponent;
  uint64_t largest, infinity, nan, negative_zero;
} format;

/* -- widen_floats -- */
static ncclResult_t widen_floats(workspace *w, format f)
{
  size_t width = (f.bits + 7) / 8, count = w->bytes / width;
  uint64_t sign = 1ull << (f.bits - 1), one = 1ull << f.fraction;
  unsigned char *old;
  TRY(replace(w, count * sizeof(float), &old));
  for (size_t i = 0; i < count; i++) {
    uint64_t code = load(old, i, width), size = code & (sign - 1);
    int exponent = size >> f.fraction;
    float value = exponent ? ldexpf(one + size % one, f.least_exponent + exponent - 1 - f.fraction)
                           : ldexpf(size, f.least_exponent - f.fraction);
    if (size > f.largest) value = size == f.infinity && size != f.nan ? INFINITY : NAN;
    if (code == sign && !f.negative_zero) value = NAN;
    ((float *)w->host)[i] = code & sign ? -value : value;
  }
  free(old);
  return ncclSuccess;
}

/* -- narrow_floats -- */
/* Round to the nearest, and ties to even. */
static ncclResult_t narrow_floats(workspace *w, format f)
{
  size_t width = (f.bits + 7) / 8, count = w->bytes / sizeof(float);
  unsigned char *old;
  TRY(replace(w, count * width, &old));
  for (size_t i = 0; i < count; i++) {
    double value = ((float *)old)[i];
    uint64_t code = isnan(value) ? f.nan : f.infinity;
    if (isfinite(value)) {
      int exponent = value && ilogb(value) > f.least_exponent ? ilogb(value) : f.least_exponent;
      code = (uint64_t)(exponent - f.least_exponent) << f.fraction;
      code += (uint64_t)nearbyint(ldexp(fabs(value), f.fraction - exponent));
      if (code > f.largest) code = f.infinity;
    }
    if (signbit(value)) code = code ? code | 1ull << (f.bits - 1) : f.negative_zero;
    store(w->host, i, width, code);
  }
  free(old);
  return ncclSuccess;
}

/* -- order_floats -- */
/* Sign and magnitude to two's complement, and back. A magnitude beyond `largest` is a NaN. */
static ncclResult_t order_floats(workspace *w, size_t width, uint64_t largest, int nan)
{
  uint64_t sign = 1ull << (8 * width - 1);
  for (size_t i = 0; i < w->bytes / width; i++) {
    uint64_t code = load(w->host, i, width), key = code & sign ? code ^ (sign - 1) : code;
    if (nan && (code & (sign - 1)) > largest) key = nan > 0 ? sign - 1 : sign;
    store(w->host, i, width, key);
  }
  return ncclSuccess;
}

/* -- get -- */
/* Rounding a double's sum or quotient of two floats gives the float's own. */
static double get(const unsigned char *data, size_t i, size_t width)
{
  return width == sizeof(float) ? ((const float *)data)[i] : ((const double *)data)[i];
}

static void set(unsigned char *data, size_t i, size_t width, double value)
{
  if (width == sizeof(float)) ((float *)data)[i] = value; else ((double *)data)[i] = value;
}

/* -- divide -- */
static ncclResult_t divide(workspace *w, size_t width, int by)
{
  for (size_t i = 0; i < w->bytes / width; i++) set(w->host, i, width, get(w->host, i, width) / by);
  return ncclSuccess;
}

/* -- fold -- */
enum { FOLD_SUM, FOLD_MEAN, FOLD_MAX, FOLD_MIN };

/* An ordered sum counts subnormals as zeros. */
static double flush(double value, size_t width)
{
  if (width == sizeof(float)) return fabsf((float)value) < FLT_MIN ? value * 0 : value;
  return fabs(value) < DBL_MIN ? value * 0 : value;
}

/* Each of `groups` ends with -1. Extrema are of complex numbers, and the first NaN wins. */
static ncclResult_t fold(workspace *w, size_t width, int how, const long long *groups, int rank,
                         int size)
{
  const long long *group = groups;
  for (; *groups != rank; groups++) if (*groups < 0) group = groups + 1;
  unsigned char *old;
  TRY(replace(w, w->bytes / size, &old));
  if (how >= FOLD_MAX) memcpy(w->host, old + group[0] * w->bytes, w->bytes);
  int members = 0;
  for (; group[members] >= 0; members++) {
    const unsigned char *piece = old + group[members] * w->bytes;
    for (size_t i = 0; i < w->bytes / width; i += how < FOLD_MAX ? 1 : 2) {
      double a = get(w->host, i, width), b = get(piece, i, width);
      if (how < FOLD_MAX) {
        set(w->host, i, width, flush(a + flush(b, width), width));
        continue;
      }
      double ai = get(w->host, i + 1, width), bi = get(piece, i + 1, width);
      int wins = how == FOLD_MAX ? b > a || (b == a && bi > ai) : b < a || (b == a && bi < ai);
      if (!isnan(a) && !isnan(ai) && (wins || isnan(b) || isnan(bi)))
        memcpy(w->host + i * width, piece + i * width, 2 * width);
    }
  }
  free(old);
  for (size_t i = 0; how == FOLD_MEAN && i < w->bytes / width; i++)
    set(w->host, i, width, flush((0.0 + get(w->host, i, width)) / members, width));
  return ncclSuccess;
}

/* -- extremum -- */
/* The buffer has `size` pieces of signed integers. Keep the largest, or least, at each position. */
static ncclResult_t extremum(workspace *w, size_t width, int largest, int size)
{
  /* With the sign bit flipped, signed integers compare as unsigned ones do. */
  uint64_t sign = 1ull << (8 * width - 1);
  w->bytes /= size;
  for (size_t i = 0, count = w->bytes / width; i < count; i++) {
    uint64_t best = load(w->host, i, width) ^ sign;
    for (int piece = 1; piece < size; piece++) {
      uint64_t other = load(w->host, piece * count + i, width) ^ sign;
      if (largest ? other > best : other < best) best = other;
    }
    store(w->host, i, width, best ^ sign);
  }
  return ncclSuccess;
}

/* -- take -- */
/* Make a buffer of `count` of the old one's equal pieces. A pick of -1 repeats the bytes of `filler`. */
static ncclResult_t take(workspace *w, int pieces, const long long *picks, int count,
                         const long long *filler, int width)
{
  size_t piece = w->bytes / pieces;
  unsigned char *old;
  TRY(replace(w, piece * count, &old));
  for (int at = 0; at < count; at++)
    for (size_t i = 0; i < piece; i++)
      w->host[at * piece + i] = picks[at] < 0 ? filler[i % width] : old[picks[at] * piece + i];
  free(old);
  return ncclSuccess;
}

/* -- resize -- */
static ncclResult_t resize(workspace *w, size_t bytes)
{
  size_t kept = bytes < w->bytes ? bytes : w->bytes;
  unsigned char *old;
  TRY(replace(w, bytes, &old));
  memcpy(w->host, old, kept);
  free(old);
  return ncclSuccess;
}

/* -- compact -- */
static ncclResult_t compact(workspace *w, size_t rows, const long long *widths, int undo, int rank,
                            int size)
{
  size_t piece = w->bytes / size;
  unsigned char *old;
  TRY(replace(w, w->bytes, &old));
  for (int peer = 0; peer < size; peer++)
    for (size_t row = 0, width = widths[undo ? rank : peer]; row < rows; row++) {
      size_t padded = peer * piece + row * (piece / rows), tight = peer * piece + row * width;
      memcpy(w->host + (undo ? padded : tight), old + (undo ? tight : padded), width);
    }
  free(old);
  return ncclSuccess;
}

/* -- zero_unless -- */
/* `ranks` ends with -1. */
static ncclResult_t zero_unless(workspace *w, const long long *ranks, int rank)
{
  while (*ranks >= 0 && *ranks != rank) ranks++;
  if (*ranks < 0) memset(w->host, 0, w->bytes);
  return ncclSuccess;
}
