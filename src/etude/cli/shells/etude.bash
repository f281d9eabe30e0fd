# Completion for bash. In ~/.bashrc: eval "$(etude --completion bash)"
_etude() {
    local word help
    local key=${2%"${2##*=}"}  # empty, unless = was taken out of COMP_WORDBREAKS
    COMPREPLY=()
    while IFS=$'\t' read -r word help; do
        case $word in
            :paths) compopt +o nospace 2>/dev/null; return 0 ;;
            *[.=]) COMPREPLY+=("$key$word") ;;
            ?*) COMPREPLY+=("$key$word ") ;;
        esac
    done < <("${1/#\~/$HOME}" --complete "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
    compopt +o default 2>/dev/null
    return 0
}
complete -o default -o nospace -F _etude etude
