#pragma once
/* bcc sizes the rings by this, and the loader sizes them anew. It is a multiple of every host's page size. */
#define PAGE_SIZE 65536
