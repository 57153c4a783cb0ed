/* SPDX-License-Identifier: GPL-2.0-only */
/* Where generic code calls into arch/x86/bulkhead. */
#ifndef _LINUX_BULKHEAD_H
#define _LINUX_BULKHEAD_H

#include <linux/execmem.h>
#include <linux/mm_types.h>

struct bulkhead_tag;
struct cred;
struct group_info;
struct key;
struct kmem_cache;
struct module;
struct uid_gid_map;
struct user_namespace;
struct vm_fault;
struct vm_struct;

#define BULKHEAD_PLACEMENTS	32

/* The search for an address at which a module's relocations form no sequence. */
struct bulkhead_placement {
	const void *file;	/* the unmodified file, which a policy names by hash */
	size_t file_size;
	unsigned int attempts;
	bool rejected;
	size_t percpu_size;	/* not 0 if the per-CPU area was to blame */
	size_t percpu_align;
	void __percpu *percpu_spacers[BULKHEAD_PLACEMENTS];
};

#ifdef CONFIG_BULKHEAD

void bulkhead_lock_down(void);
bool bulkhead_keeps_page(struct page *page, unsigned int order);
void bulkhead_take_back(struct page *page, unsigned int order);
int bulkhead_seal_module(struct module *mod, const void *elf,
			 struct bulkhead_placement *placement);
bool bulkhead_next_placement(struct bulkhead_placement *placement);
int bulkhead_start_module(struct module *mod);
void bulkhead_release_module(struct module *mod);
unsigned long bulkhead_execmem_offset(enum execmem_type type);
void bulkhead_release_execmem(void *region);
int bulkhead_seal_jit_area(void *start, size_t size);
void bulkhead_journal_audit(u16 type, const char *text, size_t length);
bool bulkhead_raise_deferred_nmi(void);
bool bulkhead_forbids_store(unsigned long pfn);
vm_fault_t bulkhead_keep_secret(struct vm_fault *vmf, struct page *page);
void bulkhead_wipe_secret(struct page *page);

/* certs/system_keyring.c has this. A keyring may be NULL. */
void visit_system_keyrings(void (*function)(struct key *keyring));

/* The allocators pass memory from a compartment's private heap to these. */
bool bulkhead_heap_free(const void *object);
size_t bulkhead_heap_size(const void *object);

/* These record who allocated an object, so that a grant can name the object. */
unsigned int bulkhead_slab_objects(struct kmem_cache *cache, unsigned int objects,
				   unsigned int order);
void bulkhead_tag_object(struct kmem_cache *cache, void *object, unsigned long caller);
void bulkhead_tag_area(struct vm_struct *area);
void bulkhead_release_area(const void *start);
void bulkhead_tag_large_object(void *object, unsigned long caller);
void bulkhead_inherit(const void *object, const void *parent);
int bulkhead_tag_percpu(void __percpu *ptr, size_t size, unsigned long caller, gfp_t gfp);
void bulkhead_untag_percpu(void __percpu *ptr);
int bulkhead_tag_device(struct vm_struct *area);
void bulkhead_untag_device(struct vm_struct *area);

/* What a module's checks remember must not outlast the memory that it is about. */
void bulkhead_forget_recent(void);
void bulkhead_forget_cache(struct kmem_cache *cache);

extern struct bulkhead_tag *bulkhead_page_tags;	/* one for each frame; NULL without a policy */
void __bulkhead_tag_pages(struct page *page, unsigned int order, unsigned long caller);

static inline void bulkhead_tag_pages(struct page *page, unsigned int order, unsigned long caller)
{
	if (bulkhead_page_tags && page)
		__bulkhead_tag_pages(page, order, caller);
}

#else

static inline void bulkhead_lock_down(void) { }
static inline bool bulkhead_keeps_page(struct page *page, unsigned int order) { return false; }
static inline void bulkhead_take_back(struct page *page, unsigned int order) { }

static inline int bulkhead_seal_module(struct module *mod, const void *elf,
				       struct bulkhead_placement *placement)
{
	return 0;
}

static inline bool bulkhead_next_placement(struct bulkhead_placement *placement)
{
	return false;
}

static inline int bulkhead_start_module(struct module *mod) { return 0; }
static inline void bulkhead_release_module(struct module *mod) { }
static inline unsigned long bulkhead_execmem_offset(enum execmem_type type) { return 0; }
static inline void bulkhead_release_execmem(void *region) { }
static inline int bulkhead_seal_jit_area(void *start, size_t size) { return 0; }
static inline void bulkhead_journal_audit(u16 type, const char *text, size_t length) { }
static inline bool bulkhead_raise_deferred_nmi(void) { return false; }
static inline bool bulkhead_forbids_store(unsigned long pfn) { return false; }
static inline vm_fault_t bulkhead_keep_secret(struct vm_fault *vmf, struct page *page) { return 0; }
static inline void bulkhead_wipe_secret(struct page *page) { }
static inline bool bulkhead_heap_free(const void *object) { return false; }
static inline size_t bulkhead_heap_size(const void *object) { return 0; }

static inline unsigned int bulkhead_slab_objects(struct kmem_cache *cache, unsigned int objects,
						 unsigned int order)
{
	return objects;
}

static inline void bulkhead_tag_object(struct kmem_cache *cache, void *object,
				       unsigned long caller)
{
}

static inline void bulkhead_tag_area(struct vm_struct *area) { }
static inline void bulkhead_release_area(const void *start) { }
static inline void bulkhead_tag_large_object(void *object, unsigned long caller) { }
static inline void bulkhead_inherit(const void *object, const void *parent) { }

static inline int bulkhead_tag_percpu(void __percpu *ptr, size_t size, unsigned long caller,
				      gfp_t gfp)
{
	return 0;
}

static inline void bulkhead_untag_percpu(void __percpu *ptr) { }
static inline int bulkhead_tag_device(struct vm_struct *area) { return 0; }
static inline void bulkhead_untag_device(struct vm_struct *area) { }
static inline void bulkhead_forget_recent(void) { }
static inline void bulkhead_forget_cache(struct kmem_cache *cache) { }

static inline void bulkhead_tag_pages(struct page *page, unsigned int order, unsigned long caller)
{
}

#endif

#ifdef CONFIG_BULKHEAD_CREDENTIALS

/* asm/bulkhead.lds.h places these to the byte, so the compiler must add no alignment. */
#define __sealed(name)	__section(".data..sealed_" #name) __aligned(4)

bool bulkhead_reserve_creds(void);
bool bulkhead_is_record(const void *address);
int bulkhead_seal_groups(struct cred *new);
bool bulkhead_free_groups(struct group_info *groups);
struct user_namespace *bulkhead_alloc_user_ns(struct kmem_cache *cache);
int bulkhead_seal_user_ns(struct user_namespace *ns);
int bulkhead_install_id_map(struct uid_gid_map *map, const struct uid_gid_map *new);
void bulkhead_unseal_user_ns(struct user_namespace *ns);
void bulkhead_free_user_ns(struct kmem_cache *cache, struct user_namespace *ns);

#else

#define __sealed(name)
#define bulkhead_alloc_user_ns(cache)		kmem_cache_zalloc(cache, GFP_KERNEL)
#define bulkhead_free_user_ns(cache, ns)	kmem_cache_free(cache, ns)

static inline bool bulkhead_reserve_creds(void) { return true; }
static inline bool bulkhead_is_record(const void *address) { return false; }
static inline int bulkhead_seal_groups(struct cred *new) { return 0; }
static inline bool bulkhead_free_groups(struct group_info *groups) { return false; }
static inline int bulkhead_seal_user_ns(struct user_namespace *ns) { return 0; }
static inline void bulkhead_unseal_user_ns(struct user_namespace *ns) { }

static inline int bulkhead_install_id_map(struct uid_gid_map *map, const struct uid_gid_map *new)
{
	return 0;
}

#endif

#endif /* _LINUX_BULKHEAD_H */
