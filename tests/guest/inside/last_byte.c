/* Drops each IPv4 source whose address ends in 9. */
int filter(struct __sk_buff *skb)
{
    return load_byte(skb, -0x100000 + 15) == 9 ? 0 : -1;
}
