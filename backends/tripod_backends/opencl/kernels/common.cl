/* Put before every kernel. All of them are OpenCL C 1.2, but for one way to take a dot product.
 *
 * Every kernel runs over a one-dimensional range that covers the whole batch, and takes the number of batch items as
 * its last argument, so one build serves every batch size. For a tensor T, T_OFFSET is where it starts in its buffer
 * and T_ITEM the distance from one item to the next, both in elements. These are of T_TYPE: float, half or char. An
 * element e stands for (e - T_ZERO) * T_SCALE, and READ and WRITE convert from and to that.
 *
 * WIDTH is the number of floats in a `vec`. ACTIVATION, ALPHA and BETA choose what `activate` does.
 * PREFETCH turns FETCH_SOON on. ALIGNED promises that every vector in READ and WRITE starts at a multiple of its size.
 */

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define UNROLL _Pragma("unroll")
#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif

/* For the body of a large kernel. PoCL compiles a kernel three times over, but a function that it calls only once.
 * Pass a local array as OWN(array): the compiler would otherwise put its address into the body, for all threads. */
#define OWN(array) (array + get_local_id(0))
#ifdef POCL_DEVICE_ADDRESS_BITS
#define BODY static __attribute__((noinline))
#else
#define BODY INLINE
#endif

/* Not the built-in min and max, which some CPU drivers leave as calls. */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The built-in prefetch() does nothing on CPU drivers. */
#if PREFETCH && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define FETCH_SOON(address) __builtin_prefetch(address, 0, 2)
#else
#define FETCH_SOON(address)
#endif

/* The names that OpenCL C lacks for a width of one. */
#define float1 float
#define char1 char
#define as_int1 as_int
#define convert_float1 convert_float
#define convert_char1 convert_char
#define vload1(offset, from) ((from)[offset])
#define vstore1(value, offset, to) ((to)[offset] = (value))
#define vload_half1 vload_half
#define vloada_half1 vload_half
#define vstore_half1 vstore_half
#define vstorea_half1 vstore_half

typedef JOIN(float, WIDTH) vec;
/* Not JOIN, which would first expand `vload`: PoCL makes that a macro. */
#define NAMED_(verb, n) v##verb##n
#define NAMED(verb, n) NAMED_(verb, n)
/* Newer releases of PoCL leave vloadn and vstoren as calls, round which every sum in a register is spilt. */
#if defined(POCL_DEVICE_ADDRESS_BITS) && __clang_major__ >= 16
#define LOAD_SOME(n, from) ({ JOIN(float, n) loaded_; __builtin_memcpy(&loaded_, from, 4 * n); loaded_; })
#define STORE_SOME(n, value, to) ({ JOIN(float, n) stored_ = (value); __builtin_memcpy(to, &stored_, 4 * n); })
#else
#define LOAD_SOME(n, from) NAMED(load, n)(0, from)
#define STORE_SOME(n, value, to) NAMED(store, n)(value, 0, to)
#endif
#define LOAD(from) LOAD_SOME(WIDTH, from)
#define STORE(value, to) STORE_SOME(WIDTH, value, to)

/* NVIDIA's compiler makes one instruction of a vector's load only if it knows the alignment. */
#if ALIGNED
#define GET(type, n, from) (*(global const type##n *)(from))
#define PUT(type, n, value, to) (*(global type##n *)(to) = (value))
#define GET_float(n, from) GET(float, n, from)
#define PUT_float(n, value, to, scale, zero) PUT(float, n, value, to)
#define GET_half(n, from) vloada_half##n(0, from)
#define PUT_half(n, value, to, scale, zero) vstorea_half##n(value, 0, to)
#else
#define GET(type, n, from) vload##n(0, from)
#define PUT(type, n, value, to) vstore##n(value, 0, to)
#define GET_float(n, from) LOAD_SOME(n, from)
#define PUT_float(n, value, to, scale, zero) STORE_SOME(n, value, to)
#define GET_half(n, from) vload_half##n(0, from)
#define PUT_half(n, value, to, scale, zero) vstore_half##n(value, 0, to)
#endif
#define GET_char(n, from) convert_float##n(GET(char, n, from))
#define PUT_char(n, value, to, scale, zero) PUT(char, n, bytes_of##n(value, 1.0f / scale, zero), to)

/* Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits. CPU drivers' rint() is far slower. */
#define DEFINE_BYTES_OF(n) \
    INLINE char##n bytes_of##n(float##n x, float factor, float zero) \
    { \
        x = MIN(MAX(x * factor, (float##n)(-128.0f - zero)), (float##n)(127.0f - zero)); \
        return convert_char##n(as_int##n(x + 12582912.0f) - (as_int(12582912.0f) - (int)zero)); \
    }
#define FOR_WIDTH(define, n) define(n)
DEFINE_BYTES_OF(1)
#if WIDTH > 1
FOR_WIDTH(DEFINE_BYTES_OF, WIDTH)
#endif

#define DECODED(T, value) (T##_SCALE == 1 && T##_ZERO == 0 ? (value) : ((value) - T##_ZERO) * T##_SCALE)
#define READ_SOME(n, T, from) DECODED(T, JOIN(GET_, T##_TYPE)(n, from))
#define WRITE_SOME(n, T, value, to) JOIN(PUT_, T##_TYPE)(n, value, to, T##_SCALE, T##_ZERO)
#define READ(T, from) READ_SOME(WIDTH, T, from)
#define WRITE(T, value, to) WRITE_SOME(WIDTH, T, value, to)
#define READ_ONE(T, from) READ_SOME(1, T, from)
#define WRITE_ONE(T, value, to) WRITE_SOME(1, T, value, to)

#define ZERO ((vec)(0.0f))
#define ONE ((vec)(1.0f))

enum {
    ACT_NONE, ACT_ABS, ACT_CLIP, ACT_ELU, ACT_ERF, ACT_EXP, ACT_GELU, ACT_GELU_TANH, ACT_HARD_SIGMOID, ACT_HARD_SWISH,
    ACT_LEAKY_RELU, ACT_LOG, ACT_MISH, ACT_NEG, ACT_RECIPROCAL, ACT_RELU, ACT_REPLACE_NAN, ACT_SELU, ACT_SIGMOID,
    ACT_SILU, ACT_SOFTPLUS, ACT_SQRT, ACT_TANH, ACT_COS, ACT_SIGN, ACT_SIN
};

#ifdef ACTIVATION

/* Unlike clamp(), this keeps a NaN, so that a fault shows in the scores. */
INLINE vec limited(vec x, float low, float high)
{
    x = x < low ? (vec)(low) : x;
    return x > high ? (vec)(high) : x;
}

INLINE vec logistic(vec x) { return 1.0f / (1.0f + exp(-x)); }

INLINE vec softplus(vec x) { return (x < 0.0f ? ZERO : x) + log1p(exp(-fabs(x))); }

/* The normal distribution's CDF, by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
 * CPU drivers evaluate the built-in erf one lane at a time. */
INLINE vec normal_cdf(vec x)
{
    const vec z = (x < 0.0f ? -x : x) * M_SQRT1_2_F;
    const vec t = 1.0f / (1.0f + 0.3275911f * z);
    const vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const vec tail = 0.5f * t * series * exp(-z * z);
    return x < 0.0f ? tail : 1.0f - tail;
}

INLINE vec activated(vec x, int kind, float alpha, float beta)
{
    switch (kind) {
    case ACT_ABS: return fabs(x);
    case ACT_CLIP: return limited(x, alpha, beta);
    case ACT_COS: return cos(x);
    case ACT_ELU: return x < 0.0f ? alpha * expm1(x) : x;
    case ACT_ERF: return erf(x);
    case ACT_EXP: return exp(x);
    case ACT_GELU: return x * normal_cdf(x);
    case ACT_GELU_TANH: return x * logistic(1.5957691216f * (x + 0.044715f * x * x * x));
    case ACT_HARD_SIGMOID: return limited(alpha * x + beta, 0.0f, 1.0f);
    case ACT_HARD_SWISH: return x * limited(x * (1.0f / 6.0f) + 0.5f, 0.0f, 1.0f);
    case ACT_LEAKY_RELU: return x < 0.0f ? alpha * x : x;
    case ACT_LOG: return log(x);
    case ACT_MISH: return x * tanh(softplus(x));
    case ACT_NEG: return -x;
    case ACT_RECIPROCAL: return 1.0f / x;
    case ACT_RELU: return x < 0.0f ? ZERO : x;
    case ACT_REPLACE_NAN: return x == x ? x : (vec)(alpha);
    case ACT_SELU: return beta * (x < 0.0f ? alpha * expm1(x) : x);
    case ACT_SIGMOID: return logistic(x);
    case ACT_SIGN: return x > 0.0f ? ONE : x < 0.0f ? -ONE : x;
    case ACT_SILU: return x * logistic(alpha * x);
    case ACT_SIN: return sin(x);
    case ACT_SOFTPLUS: return softplus(x);
    case ACT_SQRT: return sqrt(x);
    case ACT_TANH: return tanh(x);
    default: return x;
    }
}

INLINE vec activate(vec x) { return activated(x, ACTIVATION, ALPHA, BETA); }

#endif
