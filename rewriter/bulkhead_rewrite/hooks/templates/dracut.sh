#!/bin/bash
# @NOTICE@
# shellcheck disable=SC2154 # The variables are dracut's, which sources this file.

# dracut has no late hook: even the last module runs before --add-drivers and --filesystems. So this
# one attaches itself to dracut_kernel_post, which runs after them and calls depmod.
installkernel() {
	local original
	if ! original=$(declare -f dracut_kernel_post); then
		dfatal "bulkhead-rewrite: this dracut has no dracut_kernel_post; remove the hook, and rewrite the finished image"
		return 1
	fi
	eval "bulkhead_rewrite_original_$original"

	# shellcheck disable=SC2317 # dracut calls it.
	dracut_kernel_post() {
		local program=@PROGRAM@
		# What --install and --include add comes later still. dracut splits the former into words.
		# shellcheck disable=SC2206
		local late=(${install_items[@]} ${install_optional_items[@]} "${include_src[@]}")
		if ! "$program" run-hook dracut --script "${BASH_SOURCE[0]}" -- \
			"$kernel" "$initdir" "${late[@]}"; then
			dfatal "bulkhead-rewrite failed, so no image was written"
			exit 1
		fi
		bulkhead_rewrite_original_dracut_kernel_post "$@"
	}
}
