// Stand-in: see context.h.
#pragma once
