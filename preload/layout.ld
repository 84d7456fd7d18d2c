/* Every program that a preloaded one starts loads the library, and most only start and exit. Each
   page that they touch costs a fault, so what they need lies together. Only speed depends on this,
   and `perf record -e page-faults -c 1 -d` shows what is missing. */
SECTIONS {
  .text.start : {
    *crtbeginS.o(.text)
    *(.text.startup .text.startup.* .text.*constant_init*)
    *libc_nonshared.a:*(.text)
    *(.text.ibwsd_call_on_stack .text.*_own_stackEv* .text.*on_own_stack*5enter* .text.*run_once* .text.*next_definition*)
    *(.text.*__libc_start_main* .text.*find_rseq_areas* .text.*on_unload* .text.*before_exit*)
    *(.text._exit .text.close .text.fcntl .text.poll .text.*7control* .text.*track_copy*)
    *(.text.*4Next*look_up* .text.*4Next*as_own_call* .text.*forget_stale* .text.*before_closing*
      .text.*follow_forks*)
    *(.text.*_18allocate* .text.*_17release* .text.*has_sockets* .text.*12steady_clock3now*
      .text.*take_block* .text.*map_blocks* .text._Znwm* .text._Zdl*)
    *(.text.*settings* .text.*8Settings* .text.*10from_chars* .text.*__from_chars*)
    *(.text.*parse_rules* .text.*9RulesText* .text.*5Rules* .text.*4Rule*)
    *(.text.*8Handover* .text.*inherited_sockets* .text.*read_entries* .text.*14DormantSockets*)
    *(.text.*11Descriptors* .text.*note_not_forked* .text.*11ProcessExit*)
    *(.text.*10OwnerArena* .text._ZN*5ibwsd11OwnerRecord* .text.*has_ended*)
    *(.text.*make_private* .text.*duplicate_high* .text._ZN5ibwsd9PrivateFd*)
    *(.text._ZNSt6vector*3Pin*D2* .text._ZNSt6vector*6Socket*D2* .text._ZNSt6vector*basic_string*D2*)
  }
} INSERT BEFORE .text;

/* The large tables come last, so that the small variables share a page. */
SECTIONS {
  .bss.tables (NOLOAD) : {
    *(.bss.*loaded_settings*)
    *(.bss.*start_up_blocks*)
    *(.bss.*shm_refusals* .bss.*exception_slots* .bss.*never_written*)
    *(.bss.*10KnownPeers* .bss.*6polled* .bss.*8Progress6slots_* .bss.*__waiter_pool*)
    *(.bss.*private_bits* .bss.*bequeathed_bits*)
    *(.bss.*11Descriptors6slots_*)
  }
} INSERT AFTER .bss;
