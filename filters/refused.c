/* Runs when the user's own filter has dropped a packet: counts it, and passes it in a dry run. */
#include "stock/report.h"

int filter(struct __sk_buff *skb)
{
    struct alf_event event = {.ifindex = skb->ingress_ifindex};
    struct alf_table table;

    alf_source(skb, &event.source);
    alf_report(&event, ALF_R_FILTER);
    return alf_open(&table) && table.rules->dry_run ? ALF_PASS : ALF_DROP;
}
