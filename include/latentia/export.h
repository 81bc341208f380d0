// The library is built with hidden symbols; this marks the public ones.
#pragma once

#define LATENTIA_API __attribute__((visibility("default")))
