#pragma once
#define PAGE_SIZE HOST_PAGE_SIZE
