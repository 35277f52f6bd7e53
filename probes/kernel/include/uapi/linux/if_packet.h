/* bcc includes this header; the probes need nothing from it. */
