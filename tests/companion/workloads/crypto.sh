# shellcheck shell=dash disable=SC2046 source-path=SCRIPTDIR
# Every hash, and every cipher in every mode, through AF_ALG.
# shellcheck source=common.sh
. /etc/common.sh

# /proc/crypto lists the drivers of the type $1, so that two of one algorithm are both used.
drivers() {
	awk -v type="$1" '$1 == "driver" { name = $3 } $1 == "type" && $3 == type { print name }' \
		/proc/crypto
}

hashes() {
	for hash in $plain_hashes; do
		algorithms hash "$hash" "hmac($hash)"
	done
	for cipher in $ciphers; do
		algorithms hash "cmac($cipher)" "xcbc($cipher)" "vmac64($cipher)"
	done
}

modes() {
	for cipher in $ciphers; do
		algorithms skcipher "ecb($cipher)" "cbc($cipher)" "ctr($cipher)" "pcbc($cipher)" \
			"cts(cbc($cipher))" "xts(ecb($cipher))" "lrw(ecb($cipher))"
	done
}

others() {
	# shellcheck disable=SC2086 # A list.
	algorithms skcipher $streams "rfc3686(ctr(aes))" "kw(aes)" "xctr(aes)" "hctr2(aes)" \
		"adiantum(xchacha12,aes)" "adiantum(xchacha20,aes)"
}

load $(modules_like . | grep -vE '^(nls_|mac_|sch_|tcp_|nf|ipv6|dummy|brd|loop|minix)')
plain_hashes=$(drivers shash) ciphers=$(drivers cipher) streams=$(drivers skcipher)
together hashes modes others
cat /proc/crypto >/dev/null
unload_all
