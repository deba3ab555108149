// The library's one translation unit.
#include "optimiser.h"
#include "program.h"
