# Completion for fish: etude --completion fish > ~/.config/fish/completions/etude.fish
function __etude_complete
    set -l program (string replace -r '^~' $HOME -- (commandline -opc)[1])
    set -l token (commandline -ct)
    set -l key (string match -r '^[^=]*=' -- $token)
    set -l lines ($program --complete (commandline -cp | string collect) 2>/dev/null)
    if test "$lines" = :paths
        complete -C "__etude_paths $token"  # a command that fish does not know takes paths
    else if test -n "$lines"
        printf '%s\n' "$key"$lines
    end
end
complete -c etude -f -a '(__etude_complete)'
