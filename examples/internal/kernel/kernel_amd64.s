#include "textflag.h"

// The three kernels differ only in how a row's next 32 weights get multiplied by
// the 32 values of x in Y8-Y11, and added to that row's sum.

#define AHEAD 512

#define F32(at, sum) \
	PREFETCHT0  AHEAD at       \
	PREFETCHT0  576 at  \
	VMULPS      at, Y8, Y4     \
	VFMADD231PS 32 at, Y9, Y4  \
	VFMADD231PS 64 at, Y10, Y4 \
	VFMADD231PS 96 at, Y11, Y4 \
	VADDPS      Y4, sum, sum

#define F16(at, sum) \
	PREFETCHT0  AHEAD at    \
	VCVTPH2PS   at, Y4      \
	VCVTPH2PS   16 at, Y5   \
	VCVTPH2PS   32 at, Y6   \
	VCVTPH2PS   48 at, Y7   \
	VMULPS      Y4, Y8, Y4  \
	VFMADD231PS Y5, Y9, Y4  \
	VFMADD231PS Y6, Y10, Y4 \
	VFMADD231PS Y7, Y11, Y4 \
	VADDPS      Y4, sum, sum

#define Q8(at, sum) \
	PREFETCHT0   AHEAD at    \
	VPMOVSXBD    2 at, Y4    \
	VPMOVSXBD    10 at, Y5   \
	VPMOVSXBD    18 at, Y6   \
	VPMOVSXBD    26 at, Y7   \
	VPBROADCASTW at, X12     \
	VCVTDQ2PS    Y4, Y4      \
	VCVTDQ2PS    Y5, Y5      \
	VCVTDQ2PS    Y6, Y6      \
	VCVTDQ2PS    Y7, Y7      \
	VCVTPH2PS    X12, Y12    \
	VMULPS       Y4, Y8, Y4  \
	VFMADD231PS  Y5, Y9, Y4  \
	VFMADD231PS  Y6, Y10, Y4 \
	VFMADD231PS  Y7, Y11, Y4 \
	VFMADD231PS  Y4, Y12, sum

#define BEGIN \
	MOVQ   w+0(FP), SI      \
	MOVQ   stride+8(FP), BX \
	MOVQ   x+16(FP), DX     \
	MOVQ   cols+24(FP), CX  \
	LEAQ   (BX)(BX*2), R8   \
	VXORPS Y0, Y0, Y0       \
	VXORPS Y1, Y1, Y1       \
	VXORPS Y2, Y2, Y2       \
	VXORPS Y3, Y3, Y3

#define LOADX \
	VMOVUPS (DX), Y8    \
	VMOVUPS 32(DX), Y9  \
	VMOVUPS 64(DX), Y10 \
	VMOVUPS 96(DX), Y11

#define NEXT(bytes) \
	ADDQ $bytes, SI \
	ADDQ $128, DX   \
	SUBQ $32, CX

#define END \
	VHADDPS      Y1, Y0, Y0        \
	VHADDPS      Y3, Y2, Y2        \
	VHADDPS      Y2, Y0, Y0        \
	VEXTRACTF128 $1, Y0, X1        \
	VADDPS       X1, X0, X0        \
	VMOVSS       X0, y0+32(FP)     \
	VEXTRACTPS   $1, X0, y1+36(FP) \
	VEXTRACTPS   $2, X0, y2+40(FP) \
	VEXTRACTPS   $3, X0, y3+44(FP) \
	VZEROUPPER

TEXT ·dot4F32(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	F32((SI), Y0)
	F32((SI)(BX*1), Y1)
	F32((SI)(BX*2), Y2)
	F32((SI)(R8*1), Y3)
	NEXT(128)
	JNZ loop
	END
	RET

TEXT ·dot4F16(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	F16((SI), Y0)
	F16((SI)(BX*1), Y1)
	F16((SI)(BX*2), Y2)
	F16((SI)(R8*1), Y3)
	NEXT(64)
	JNZ loop
	END
	RET

TEXT ·dot4Q8(SB), NOSPLIT, $0-48
	BEGIN

loop:
	LOADX
	Q8((SI), Y0)
	Q8((SI)(BX*1), Y1)
	Q8((SI)(BX*2), Y2)
	Q8((SI)(R8*1), Y3)
	NEXT(34)
	JNZ loop
	END
	RET
