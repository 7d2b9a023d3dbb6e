#include "textflag.h"

// The three kernels differ only in how a row's next 32 weights become floats in
// V24-V31. The 32 values of x are in V16-V23.

// The assembler has no names for these. An upper of 1 takes the upper half.
#define FADDP(m, n, d) WORD $(0x6e20d400 | m<<16 | n<<5 | d)
#define FCVTL(upper, n, d) WORD $(0x0e217800 | upper<<30 | n<<5 | d)
#define SXTLB(upper, n, d) WORD $(0x0f08a400 | upper<<30 | n<<5 | d)
#define SXTLH(upper, n, d) WORD $(0x0f10a400 | upper<<30 | n<<5 | d)
#define SCVTF(d) WORD $(0x4e21d800 | d<<5 | d)

#define ACCUMULATE(sum) \
	VFMLA V16.S4, V24.S4, sum \
	VFMLA V17.S4, V25.S4, sum \
	VFMLA V18.S4, V26.S4, sum \
	VFMLA V19.S4, V27.S4, sum \
	VFMLA V20.S4, V28.S4, sum \
	VFMLA V21.S4, V29.S4, sum \
	VFMLA V22.S4, V30.S4, sum \
	VFMLA V23.S4, V31.S4, sum

#define F32(at, sum) \
	VLD1.P 64(at), [V24.S4, V25.S4, V26.S4, V27.S4] \
	VLD1.P 64(at), [V28.S4, V29.S4, V30.S4, V31.S4] \
	ACCUMULATE(sum)

#define HALVES(n, a, b) FCVTL(0, n, a); FCVTL(1, n, b)

#define F16(at, sum) \
	VLD1.P 64(at), [V4.H8, V5.H8, V6.H8, V7.H8] \
	HALVES(4, 24, 25)                           \
	HALVES(5, 26, 27)                           \
	HALVES(6, 28, 29)                           \
	HALVES(7, 30, 31)                           \
	ACCUMULATE(sum)

#define BYTES(upper, n, a, b) SXTLB(upper, n, 6); SXTLH(0, 6, a); SXTLH(1, 6, b); SCVTF(a); SCVTF(b)

#define Q8(at, sum) \
	MOVHU.P 2(at), R7                \
	VLD1.P  32(at), [V4.B16, V5.B16] \
	VDUP    R7, V7.H4                \
	FCVTL(0, 7, 7)                   \
	BYTES(0, 4, 24, 25)              \
	BYTES(1, 4, 26, 27)              \
	BYTES(0, 5, 28, 29)              \
	BYTES(1, 5, 30, 31)              \
	VMOVI   $0, V6.B16               \
	ACCUMULATE(V6.S4)                \
	VFMLA   V6.S4, V7.S4, sum

#define BEGIN \
	MOVD  w+0(FP), R0      \
	MOVD  stride+8(FP), R4 \
	MOVD  x+16(FP), R5     \
	MOVD  cols+24(FP), R6  \
	ADD   R4, R0, R1       \
	ADD   R4, R1, R2       \
	ADD   R4, R2, R3       \
	VMOVI $0, V0.B16       \
	VMOVI $0, V1.B16       \
	VMOVI $0, V2.B16       \
	VMOVI $0, V3.B16

#define LOADX \
	VLD1.P 64(R5), [V16.S4, V17.S4, V18.S4, V19.S4] \
	VLD1.P 64(R5), [V20.S4, V21.S4, V22.S4, V23.S4]

#define END \
	FADDP(1, 0, 0)      \
	FADDP(3, 2, 2)      \
	FADDP(2, 0, 0)      \
	MOVD $y0+32(FP), R0 \
	VST1 [V0.S4], (R0)

TEXT ·dot4F32(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	F32(R0, V0.S4)
	F32(R1, V1.S4)
	F32(R2, V2.S4)
	F32(R3, V3.S4)
	SUBS $32, R6
	BNE  loop
	END
	RET

TEXT ·dot4F16(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	F16(R0, V0.S4)
	F16(R1, V1.S4)
	F16(R2, V2.S4)
	F16(R3, V3.S4)
	SUBS $32, R6
	BNE  loop
	END
	RET

TEXT ·dot4Q8(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	Q8(R0, V0.S4)
	Q8(R1, V1.S4)
	Q8(R2, V2.S4)
	Q8(R3, V3.S4)
	SUBS $32, R6
	BNE  loop
	END
	RET
