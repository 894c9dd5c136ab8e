; sum = sum * a + b in FP16 on a CPU that cannot even convert it. Compilers then call a routine for each
; conversion. The JIT has no such library, so the routines are here. They handle finite values only.

; Moving the bits into place and scaling by 2^112 fixes the exponent's bias.
define internal float @widen(i16 %half) noinline nounwind {
  %spread = sext i16 %half to i32
  %shifted = shl i32 %spread, 13
  %bits = and i32 %shifted, -1879048193 ; 0x8FFFFFFF drops the copies of the sign.
  %tiny = bitcast i32 %bits to float
  %value = fmul float %tiny, 0x46F0000000000000
  ret float %value
}

define internal i16 @narrow(float %value) noinline nounwind {
  %tiny = fmul float %value, 0x38F0000000000000
  %bits = bitcast float %tiny to i32
  %kept = lshr i32 %bits, 13
  %odd = and i32 %kept, 1
  %nudged = add i32 %bits, 4095
  %rounded = add i32 %nudged, %odd
  %low = lshr i32 %rounded, 13
  %size = and i32 %low, 32767
  %high = lshr i32 %bits, 16
  %sign = and i32 %high, 32768
  %joined = or i32 %size, %sign
  %half = trunc i32 %joined to i16
  ret i16 %half
}

{% extends "frame.ll" %}
{% block chain %}
  %wide.sum{{ i }} = call float @widen(i16 %sum{{ i }})
  %wide.a{{ i }} = call float @widen(i16 %a{{ a }})
  %exact.product{{ i }} = fmul float %wide.sum{{ i }}, %wide.a{{ i }}
  %product{{ i }} = call i16 @narrow(float %exact.product{{ i }})
  %wide.product{{ i }} = call float @widen(i16 %product{{ i }})
  %wide.b{{ i }} = call float @widen(i16 %b{{ b }})
  %exact{{ i }} = fadd float %wide.product{{ i }}, %wide.b{{ i }}
  %next{{ i }} = call i16 @narrow(float %exact{{ i }})
{% endblock %}
