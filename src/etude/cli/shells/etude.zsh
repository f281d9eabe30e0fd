#compdef etude
# Completion for zsh. In ~/.zshrc, after compinit: eval "$(etude --completion zsh)"
_etude() {
    local line program=${(Q)words[1]/#\~/$HOME}
    local -a lines whole unfinished
    lines=(${(f)"$($program --complete "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
    compset -P 1 '*='
    if [[ $lines == :paths ]]; then
        _files
        return
    fi
    for line in $lines; do
        if [[ $line == *[.=]$'\t'* ]]; then
            unfinished+=(${${line%$'\t'}/$'\t'/:})
        else
            whole+=(${${line%$'\t'}/$'\t'/:})
        fi
    done
    _describe etude whole -- unfinished -S ''
}

if [[ $funcstack[1] == _etude ]]; then  # it was saved as _etude in a folder of $fpath
    _etude "$@"
else
    compdef _etude etude
fi
