# Gives each server the rules in server.rules. With --check, it only says what would change.
- name: Set the firewall's rules
  hosts: all
  become: true
  gather_facts: false
  tasks:
    # If the new rules lock Ansible out, nothing confirms them, and the earlier ones come back.
    - name: Try the rules
      ansible.builtin.command:
        cmd: alfwrapper protect --rules /dev/stdin --json {{ '--diff' if ansible_check_mode else '--try 5min' }}
        stdin: "{{ lookup('ansible.builtin.file', 'server.rules') }}"
      check_mode: false
      register: tried
      changed_when: tried.rc == 0 and (tried.stdout | from_json).changed

    - name: Say what is added and removed
      ansible.builtin.debug:
        msg:
          added: "{{ (tried.stdout | from_json).added }}"
          removed: "{{ (tried.stdout | from_json).removed }}"
      when: tried.changed

    # An open connection stays open under any rules, so only a new one shows that they let Ansible in.
    - name: Connect again
      ansible.builtin.meta: reset_connection

    - name: Keep the rules
      ansible.builtin.command: alfwrapper protect --confirm --all
      when: tried.changed and not ansible_check_mode
