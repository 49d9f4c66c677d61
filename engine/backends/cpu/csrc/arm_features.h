// What an Arm processor can do, which only the operating system may ask it.
#pragma once

namespace headrace {

struct ArmFeatures {
  bool dotprod, i8mm, bf16;
  bool apple;
};

ArmFeatures arm_features();

}  // namespace headrace
