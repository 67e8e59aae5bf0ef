; Instructions that Triton does not form by itself. As LLVM IR, unlike inline assembly, they stay
; visible to the scheduler and to the pass that inserts wait states.
target triple = "amdgcn-amd-amdhsa"

declare float @llvm.amdgcn.fdot2(<2 x half>, <2 x half>, float, i1 immarg)
declare float @llvm.amdgcn.fdot2.f32.bf16(<2 x bfloat>, <2 x bfloat>, float, i1 immarg)

define float @asym_moe_dot2_fp16(i32 %a, i32 %b, float %sum) alwaysinline {
  %x = bitcast i32 %a to <2 x half>
  %y = bitcast i32 %b to <2 x half>
  %result = call float @llvm.amdgcn.fdot2(<2 x half> %x, <2 x half> %y, float %sum, i1 false)
  ret float %result
}

define float @asym_moe_dot2_bf16(i32 %a, i32 %b, float %sum) alwaysinline {
  %x = bitcast i32 %a to <2 x bfloat>
  %y = bitcast i32 %b to <2 x bfloat>
  %result = call float @llvm.amdgcn.fdot2.f32.bf16(<2 x bfloat> %x, <2 x bfloat> %y, float %sum, i1 false)
  ret float %result
}

; (pair - zero) * scale, on both fp16 halves of a word at once.
define i32 @asym_moe_dequantize2(i32 %pair, half %zero, half %scale) alwaysinline {
  %codes = bitcast i32 %pair to <2 x half>
  %zero1 = insertelement <2 x half> poison, half %zero, i32 0
  %zero2 = shufflevector <2 x half> %zero1, <2 x half> poison, <2 x i32> zeroinitializer
  %scale1 = insertelement <2 x half> poison, half %scale, i32 0
  %scale2 = shufflevector <2 x half> %scale1, <2 x half> poison, <2 x i32> zeroinitializer
  %centred = fsub <2 x half> %codes, %zero2
  %weights = fmul <2 x half> %centred, %scale2
  %result = bitcast <2 x half> %weights to i32
  ret i32 %result
}

; pair * scale, likewise.
define i32 @asym_moe_multiply2(i32 %pair, half %scale) alwaysinline {
  %values = bitcast i32 %pair to <2 x half>
  %scale1 = insertelement <2 x half> poison, half %scale, i32 0
  %scale2 = shufflevector <2 x half> %scale1, <2 x half> poison, <2 x i32> zeroinitializer
  %weights = fmul <2 x half> %values, %scale2
  %result = bitcast <2 x half> %weights to i32
  ret i32 %result
}

declare <2 x i16> @llvm.usub.sat.v2i16(<2 x i16>, <2 x i16>)

; max(pair - step, 0), on both halves of a word as unsigned integers.
define i32 @asym_moe_lower2(i32 %pair, i16 %step) alwaysinline {
  %values = bitcast i32 %pair to <2 x i16>
  %step1 = insertelement <2 x i16> poison, i16 %step, i32 0
  %step2 = shufflevector <2 x i16> %step1, <2 x i16> poison, <2 x i32> zeroinitializer
  %lowered = call <2 x i16> @llvm.usub.sat.v2i16(<2 x i16> %values, <2 x i16> %step2)
  %result = bitcast <2 x i16> %lowered to i32
  ret i32 %result
}

declare i32 @llvm.amdgcn.perm(i32, i32, i32)

define i32 @asym_moe_pick_bytes(i32 %low, i32 %high, i32 %indices) alwaysinline {
  %result = call i32 @llvm.amdgcn.perm(i32 %high, i32 %low, i32 %indices)
  ret i32 %result
}

; Two floats truncated to bf16, in one word. 0x07060302 picks the upper two bytes of each.
define i32 @asym_moe_truncate2(float %low, float %high) alwaysinline {
  %a = bitcast float %low to i32
  %b = bitcast float %high to i32
  %result = call i32 @llvm.amdgcn.perm(i32 %b, i32 %a, i32 u0x07060302)
  ret i32 %result
}

declare void @llvm.amdgcn.sched.barrier(i32 immarg)

define i32 @asym_moe_fence(i32 %a) alwaysinline {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 %a
}

define half @asym_moe_pin(half %x) alwaysinline {
  ret half %x
}
