/* The three kinds of arithmetic in a GPU product. A `unit` is what one step of the sum multiplies:
 *
 * - by default a float, widened from however x and w are stored;
 * - with HALF_ARITHMETIC a half. Sums stay in half for HALF_STEPS steps at most, so long ones keep their precision;
 * - with DOT an int that holds four channels of 8 bits. x and w are then arrays of such ints.
 *
 * A work-item holds ROWS by VECTORS sums of four columns each.
 */

#define HALF_STEPS 32

#define DOT_PLAIN 1
#define DOT_KHRONOS 2
#define DOT_NVIDIA 3
#define DOT_AMD 4
#define DOT_AMD_MIXED 5
#define DOT_ARM 6

/* Loads keep their bits until they are needed, or the conversion would wait for them. */
#define BITS_float float
#define BITS_half ushort
#define BITS_char char
#define BITS_int int
#define BITS(T) JOIN(BITS_, T##_TYPE)
#define BITS4(T) JOIN(BITS(T), 4)

INLINE float4 floats_of_float(float4 bits) { return bits; }
INLINE float4 floats_of_half(ushort4 bits) { return vload_half4(0, (const half *)&bits); }
INLINE float4 floats_of_char(char4 bits) { return convert_float4(bits); }
#define FLOATS(T, bits) DECODED(T, JOIN(floats_of_, T##_TYPE)(bits))

#if DOT

#if DOT == DOT_ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

typedef int unit;
typedef int4 unit4;
typedef int4 total4;
#define UNITS(T, bits) (bits)
#define PADDING ((int)(((int)X_ZERO & 255) * 0x01010101u))

INLINE int add_dot(int a, int b, int sum)
{
#if DOT == DOT_KHRONOS
    return sum + dot_4x8packed_ss_int(as_uint(a), as_uint(b));
#elif DOT == DOT_NVIDIA
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif DOT == DOT_AMD
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#elif DOT == DOT_AMD_MIXED
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif DOT == DOT_ARM
    return sum + arm_dot(as_char4(a), as_char4(b));
#else
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.s0 + products.s1 + products.s2 + products.s3;
#endif
}

#elif HALF_ARITHMETIC

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half unit;
typedef half4 unit4;
typedef float4 total4;
#define HALVES_float(T, bits) convert_half4(bits)
#define HALVES_half(T, bits) as_half4(bits)
#define UNITS(T, bits) JOIN(HALVES_, T##_TYPE)(T, bits)
#define PADDING ((half)0.0f)

#else

typedef float unit;
typedef float4 unit4;
typedef float4 total4;
#define UNITS(T, bits) FLOATS(T, bits)
#define PADDING 0.0f

#endif

#define EACH_ROW(r) UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

typedef struct {
    total4 total[ROWS][VECTORS];
#if HALF_ARITHMETIC
    half4 recent[ROWS][VECTORS];
#endif
} Sums;

INLINE unit component(unit4 quad, int i) { return i == 0 ? quad.s0 : i == 1 ? quad.s1 : i == 2 ? quad.s2 : quad.s3; }

INLINE void clear(Sums *sums)
{
    EACH_ROW(r) {
        EACH_VECTOR(v) {
            sums->total[r][v] = 0;
#if HALF_ARITHMETIC
            sums->recent[r][v] = 0;
#endif
        }
    }
}

/* Adds one step to row `r`. */
INLINE void accumulate(Sums *sums, int r, unit x, const unit4 *w)
{
    EACH_VECTOR(v) {
#if DOT
        const int4 t = sums->total[r][v];
        sums->total[r][v] = (int4)(add_dot(x, w[v].s0, t.s0), add_dot(x, w[v].s1, t.s1), add_dot(x, w[v].s2, t.s2),
                                   add_dot(x, w[v].s3, t.s3));
#elif HALF_ARITHMETIC
        sums->recent[r][v] = fma((half4)(x), w[v], sums->recent[r][v]);
#else
        sums->total[r][v] += x * w[v];
#endif
    }
}

/* Ends a slice, with `left` steps still to come. */
INLINE void settle(Sums *sums, uint left)
{
#if HALF_ARITHMETIC
    if (left % HALF_STEPS)
        return;
    EACH_ROW(r) {
        EACH_VECTOR(v) {
            sums->total[r][v] += convert_float4(sums->recent[r][v]);
            sums->recent[r][v] = 0;
        }
    }
#endif
}
