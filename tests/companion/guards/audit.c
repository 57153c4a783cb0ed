// SPDX-License-Identifier: GPL-2.0-only
/* "audit COUNT TEXT" sends the kernel that many user messages. */
#include "guards.h"

#include <linux/audit.h>
#include <linux/netlink.h>
#include <sys/socket.h>

void audit(char **arguments)
{
	int channel = must(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT));
	struct {
		struct nlmsghdr header;
		union {
			char text[AUDIT_MESSAGE_TEXT_MAX];
			struct nlmsgerr answer;
		};
	} message;

	for (int count = atoi(arguments[0]); count > 0; count--) {
		snprintf(message.text, sizeof(message.text), "%s", arguments[1]);
		message.header = (struct nlmsghdr){
			.nlmsg_len = NLMSG_LENGTH(strlen(message.text) + 1),
			.nlmsg_type = AUDIT_USER,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK,
		};
		must(send(channel, &message, message.header.nlmsg_len, 0));
		must(recv(channel, &message, sizeof(message), 0));
		errno = -message.answer.error;
		if (errno)
			err(1, "audit");
	}
}
