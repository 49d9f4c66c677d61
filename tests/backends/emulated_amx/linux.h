// Linux and the processor, as the AMX kernels meet them. See linux.cpp.
#pragma once

bool tiles_are_permitted();
